"""What the flags of transformers' `TrainingArguments`, configurations and example scripts correspond to here.

A flag is an alias only if it means exactly the same. Any other flag is refused, with the difference.
docs/from_transformers.md shows the aliases, and a test keeps it equal to them.
"""

from collections.abc import Mapping
from typing import Literal, NamedTuple

PRETRAINING = ("pretrain", "prepare", "plan")
FINETUNING = ("finetune",)
TRAINING = (*PRETRAINING, *FINETUNING)


class Alias(NamedTuple):
    theirs: str
    ours: str
    commands: tuple[str, ...] = ()  # by default, every command that has our flag
    # With "count", it means the same only for a whole number of 1 or more. A "switch" may be followed by True or False.
    kind: Literal["value", "count", "switch"] = "value"
    translations: Mapping[str, str] = {}  # our arguments for each value that means the same


class Difference(NamedTuple):
    theirs: str  # one or more flags, separated by spaces
    advice: str


ALIASES = (
    Alias("--model_name_or_path", "--model"),
    Alias("--tokenizer_name", "--tokenizer"),
    Alias("--output_dir", "--out", (*TRAINING, "export", "tokenizer")),
    Alias("--train_file", "--train", FINETUNING),
    Alias("--train_file", "--data", PRETRAINING),
    Alias("--validation_file", "--dev", FINETUNING),
    Alias("--validation_file", "--validation", PRETRAINING),
    Alias("--test_file", "--test", FINETUNING),
    Alias("--text_column_name", "--text"),
    Alias("--label_column_name", "--label"),
    Alias("--max_train_samples", "--limit", FINETUNING),
    Alias("--max_eval_samples", "--dev-limit", FINETUNING),
    Alias("--max_seq_length", "--seq-len"),
    Alias("--max_length", "--seq-len"),
    Alias("--num_train_epochs", "--epochs", kind="count"),
    Alias("--max_steps", "--steps", kind="count"),
    Alias("--learning_rate", "--lr"),
    Alias("--adam_epsilon", "--eps"),
    Alias("--max_grad_norm", "--clip"),
    Alias(
        "--optim", "--optimizer", translations=dict.fromkeys(["adamw_torch", "adamw_torch_fused"], "--optimizer adamw")
    ),
    Alias("--logging_steps", "--log-every", kind="count"),
    Alias("--eval_steps", "--validate-every", kind="count"),
    Alias("--save_steps", "--checkpoint-every", kind="count"),
    Alias("--report_to", "--logger", translations={"wandb": "--logger wandb"}),
    # Not in the commands that take texts, where the word after the flag could be one of the texts.
    Alias(
        "--bf16",
        "--precision",
        (*TRAINING, "evaluate"),
        "switch",
        {"true": "--precision bfloat16", "false": "--precision float32"},
    ),
    Alias("--gradient_checkpointing", "--remat", TRAINING, "switch", {"true": "--remat", "false": "--no-remat"}),
    Alias("--activation_checkpointing", "--remat", TRAINING, "switch", {"true": "--remat", "false": "--no-remat"}),
    Alias("--hidden_size", "--width", TRAINING),
    Alias("--num_hidden_layers", "--layers", TRAINING),
    Alias("--num_attention_heads", "--heads", TRAINING),
    Alias("--intermediate_size", "--mlp-width", TRAINING),
    Alias("--max_position_embeddings", "--context", TRAINING),
    Alias("--attention_probs_dropout_prob", "--attention-dropout", TRAINING),
    Alias("--num_beams", "--beams"),
)

# For a flag that is also an alias, this covers the commands and the values for which it is not one.
DIFFERENCES = (
    Difference(
        "--per_device_train_batch_size --per_gpu_train_batch_size --train_batch_size",
        "Use --batch-size, which is the global batch size: the batch size per device x the number of devices "
        "x the gradient accumulation steps.",
    ),
    Difference(
        "--gradient_accumulation_steps",
        "Use --microbatches, which splits the batch, whereas transformers multiplies it. Set --batch-size to "
        "the batch size per device x the number of devices x the gradient accumulation steps.",
    ),
    Difference(
        "--per_device_eval_batch_size --eval_batch_size",
        "Leave it out when training. In evaluate and predict, use --batch-size, which counts all devices together.",
    ),
    Difference(
        "--warmup_steps --warmup_ratio",
        "Use --warmup, which takes a number of steps or, below 1, a fraction of all steps. "
        "Linear, cosine and constant schedules round that fraction down, and their first update has a learning rate "
        "of lr / warmup. transformers rounds up, and starts at 0.",
    ),
    Difference(
        "--lr_scheduler_type",
        "Use --schedule linear, cosine or constant. Each has a warm-up unless you give --warmup 0, "
        "and a decay ends at --final-lr-ratio, which is not 0 for every preset.",
    ),
    Difference("--adam_beta1 --adam_beta2", "Use --betas, which takes both values, as in --betas 0.9 0.999."),
    Difference("--optim", "Use --optimizer. Only adamw_torch and adamw_torch_fused have an equivalent, adamw."),
    Difference(
        "--num_train_epochs",
        "In finetune, use --epochs, which rounds a fraction of an epoch to the nearest step; transformers rounds up. "
        "In pretrain, use --steps, which counts updates.",
    ),
    Difference(
        "--max_steps", "In pretrain, use --steps with 1 or more. In finetune, use --epochs, which may be a fraction."
    ),
    Difference(
        "--logging_steps --eval_steps --save_steps",
        "Use --log-every, --validate-every or --checkpoint-every, which take a whole number of steps, not a fraction.",
    ),
    Difference(
        "--eval_strategy --evaluation_strategy --save_strategy --logging_strategy",
        "Leave it out: --validate-every, --checkpoint-every and --log-every always count steps. "
        "By default, finetune validates after each epoch.",
    ),
    Difference(
        "--save_total_limit",
        "Use --keep-last, which keeps the best checkpoint in addition; transformers counts it within the limit.",
    ),
    Difference(
        "--load_best_model_at_end --metric_for_best_model --greater_is_better",
        "In finetune, use --keep best, which chooses by the task's main metric, not by the loss. "
        "--keep-best names another metric, as in --keep-best max:validation_f1.",
    ),
    Difference(
        "--early_stopping_patience",
        "In finetune, use --patience, which follows the task's main metric, not the loss. "
        "Add --keep best to keep the best model.",
    ),
    Difference(
        "--mlm_probability",
        "Use --mask-rate, which masks that fraction of every sequence; transformers decides for each token "
        "independently. Add --sentence-task none to train without next-sentence prediction.",
    ),
    Difference(
        "--block_size",
        "Use --seq-len. A sequence of N tokens has N prediction targets here, and N - 1 in transformers.",
    ),
    Difference(
        "--max_length --max_seq_length",
        "In generate, use --max-new-tokens, which does not count the prompt. "
        "predict truncates to the --seq-len that the model was fine-tuned with.",
    ),
    Difference(
        "--max_train_samples --max_eval_samples",
        "In pretrain, use --limit, which counts documents, and --validation-tokens, which counts tokens. "
        "In evaluate, use --limit.",
    ),
    Difference(
        "--validation_split_percentage", "Use --holdout, which takes a fraction: 0.05 for 5 percent of the data."
    ),
    Difference(
        "--line_by_line", "Use --documents line. Each line is then a document, but a sequence may hold several lines."
    ),
    Difference(
        "--doc_stride",
        "With --task span, use --overlap, the number of tokens that two windows share. "
        "In BERT's original code, doc_stride is the distance between two windows instead.",
    ),
    Difference(
        "--hidden_dropout_prob",
        "Use --dropout, which also sets the attention dropout unless you give --attention-dropout.",
    ),
    Difference(
        "--bf16 --fp16",
        "Use --precision bfloat16 for mixed precision, or --precision float32. Computing in float16 is not supported.",
    ),
    Difference(
        "--group_by_length --train_sampling_strategy",
        "finetune has random batches by default. Use --by-length to group examples of similar length.",
    ),
    Difference(
        "--do_train --do_eval --do_predict",
        "Leave it out. Training always runs, and finetune scores --dev and --test when you give them. "
        "Without training, use the commands evaluate and predict.",
    ),
    Difference(
        "--resume_from_checkpoint --overwrite_output_dir",
        "Leave it out. The same command resumes the run in --out from its last checkpoint; a new run needs a new "
        "folder. To start a new run from a checkpoint's weights, use --model RUN --step N.",
    ),
    Difference(
        "--dataset_name --dataset_config_name --task_name",
        "Give files, hf://datasets/OWNER/NAME/FILES or tfds:NAME to --data or --train. "
        "In finetune, --task names the kind of task, such as classify.",
    ),
    Difference("--config_name --model_type", "Use --arch, which names a preset and starts from random weights."),
    Difference("--fsdp --deepspeed", "Use --mesh, as in --mesh fsdp=8. It does not change the global batch size."),
    Difference(
        "--do_sample", "generate samples by default, with no top-k limit. Use --temperature 0 for greedy search."
    ),
    Difference(
        "--trust_remote_code",
        "Code from the Hub is never run. For a model that was trained with your own code, use --code FILE.",
    ),
    Difference(
        "--report_to",
        "Use --logger wandb for Weights & Biases, or leave it out. "
        "metrics.jsonl and TensorBoard's files are always written to the run's folder.",
    ),
    Difference("--push_to_hub --hub_model_id", "Run gptbert export, and upload its folder with hf upload."),
    Difference(
        "--torch_compile --dataloader_num_workers --remove_unused_columns --pad_to_max_length",
        "Leave it out. Compiling, data loading and padding are automatic.",
    ),
)
