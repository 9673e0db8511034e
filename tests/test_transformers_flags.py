"""transformers' flags on our command line, and the page that lists them."""

import dataclasses
import re
import shlex
from pathlib import Path

import pytest

import gptbert as gb
from gptbert.cli import training
from gptbert.cli.main import _COMMANDS, build_parser, main
from gptbert.cli.spellings import hyphenated, respelt
from gptbert.cli.transformers_flags import ALIASES, DIFFERENCES
from gptbert.train.optim import Schedule

PAGE = (Path(__file__).parent.parent / "docs/from_transformers.md").read_text()


@pytest.fixture
def settings_of(monkeypatch):
    """The settings with which a command would train."""

    class Stop(Exception):
        pass

    def stop(settings):
        raise Stop(settings)

    def parse(line):
        with pytest.raises(Stop) as stopped:
            main(shlex.split(line))
        return stopped.value.args[0]

    monkeypatch.setattr(training.finetuning, "finetune", stop)
    monkeypatch.setattr(training.pretraining, "pretrain", stop)
    return parse


@pytest.fixture(scope="module")
def parsers():
    return {name: build_parser(name, [])[0] for name in _COMMANDS}


@pytest.mark.parametrize("spell", [str, lambda line: re.sub(r"--\w+", lambda flag: flag[0].replace("_", "-"), line)])
def test_a_fine_tuning_command_of_transformers(spell, settings_of, capsys):
    found = settings_of(
        spell(
            "finetune --model_name_or_path my_bert --train_file a_b.csv --validation_file=dev_set.csv --test_file t "
            "'--output_dir=my run' --learning_rate 3e-5 --num_train_epochs 4.0 --max_seq_length 64 --weight_decay 0 "
            "--adam_epsilon 1e-7 --max_grad_norm 0.5 --optim adamw_torch --bf16 --eval_steps 50 --save_steps=70 "
            "--logging_steps 5 --gradient_checkpointing False --max_train_samples 9 --max_eval_samples 8 "
            "--text_column_name a --label_column_name b"
        )
    )
    expected = gb.Finetune(
        model="my_bert", train="a_b.csv", dev=["dev_set.csv"], test=["t"], out="my run", lr=3e-5, epochs=4,
        seq_len=64, weight_decay=0, eps=1e-7, clip=0.5, optimizer="adamw", precision="bfloat16", validate_every=50,
        checkpoint_every=70, log_every=5, remat=False, limit=9, dev_limit=8, text=["a"], label="b",
    )  # fmt: skip
    assert found == expected and "defaults, which differ" in capsys.readouterr().err


def test_a_pretraining_command_of_transformers(settings_of, capsys):
    found = settings_of(
        "pretrain --arch bert-tiny --hidden_size 48 --num_hidden_layers 3 --num_attention_heads 6 --max_length 20 "
        "--intermediate_size 7 --max_position_embeddings 30 --attention_probs_dropout_prob 0.2 --tokenizer_name bytes "
        "--train_file a --validation_file b --max_steps 11 --bf16 no --activation_checkpointing --mask_rate 0.4"
    )
    expected = gb.Pretrain(
        arch=gb.preset("bert-tiny", width=48, layers=3, heads=6, mlp_width=7, context=30), seq_len=20, data=["a"],
        attention_dropout=0.2, tokenizer="bytes", validation=["b"], steps=11, precision="float32", remat=True,
        objective=gb.Masked(rate=0.4),
    )  # fmt: skip
    assert found == expected and capsys.readouterr().err
    assert settings_of("pretrain --arch gpt-tiny --data a --seq_len 9").seq_len == 9 and not capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("finetune --gradient-accumulation-steps 4", "--microbatches, which splits the batch"),
        ("finetune --per_device_train_batch_size=8 --warmup_ratio 0.1", "global batch size.*\n.*Use --warmup"),
        ("finetune --num_train_epochs 2.5", "--epochs, which rounds"),
        ("finetune --max_steps 100", "In finetune, use --epochs"),
        ("finetune --eval_steps 0.1", "--validate-every.*not a fraction"),
        ("finetune --optim adafactor", "Use --optimizer"),
        ("finetune --bf16 --precision float32", "--bf16 and --precision are the same setting"),
        ("finetune --max_length 8 --max_seq_length 9", "same setting"),
        ("finetune --bf16 maybe", "True, False or no value"),
        ("finetune --train a --learning_rat 1", "did you mean --learning-rate"),
        ("pretrain --max_steps -1", "--steps with 1 or more"),
        ("pretrain --max_steps many", "invalid int"),
        ("pretrain --num_train_epochs 3", "In pretrain, use --steps"),
        ("pretrain --max_train_samples 3", "--limit, which counts documents"),
        ("pretrain --mlm_probability 0.2", "--mask-rate.*--sentence-task none"),
        ("pretrain --rate 0.2", "Python field is --mask-rate"),
        ("generate --model m --max-length 20 hi", "--max-new-tokens, which does not count the prompt"),
        ("generate --model m --bf16 yes", "Use --precision"),
        ("embed --model m --num_hidden_layers 2", "--layers in other commands"),
        ("evaluate --model m --data d --output_dir o", "--out in other commands"),
    ],
)
def test_a_flag_with_another_meaning_is_refused(line, message, capsys):
    with pytest.raises(SystemExit) as stop:
        main(line.split())
    out, err = capsys.readouterr()
    assert stop.value.code == 2 and not out and re.search(message, err) and err.count("gptbert: ") == 1


def test_our_own_flags_and_the_texts_are_left_alone(parsers):
    theirs = {hyphenated(flag) for each in (*ALIASES, *DIFFERENCES) for flag in each.theirs.split()}
    for name, parser in parsers.items():
        own = [*parser._option_string_actions, "a_b", "--a_b is text", "--", "--learning_rate", "--fp16"]
        assert not theirs & set(own[:-2]) and respelt(parser, name, own) == (own, False)


def test_every_flag_that_the_tables_name_exists(parsers):
    own = {flag for parser in parsers.values() for flag in parser._option_string_actions} | {"--overlap"}
    named = {flag for each in DIFFERENCES for flag in re.findall(r"--[\w-]+", each.advice)}
    assert named | {each.ours for each in ALIASES} <= own


def test_inspect_takes_the_aliases_of_the_command_that_it_stands_for(tmp_path, capsys):
    (tmp_path / "a.tsv").write_text("text\tlabel\nfirst\tx\nsecond\ty\nthird\tx\n")
    main(f"inspect --arch bert-tiny --tokenizer bytes --train_file {tmp_path}/a.tsv --max_train_samples 2".split())
    assert capsys.readouterr().out.count("a.tsv") == 2


def test_the_warm_up_differs_as_the_message_says():
    """For a fraction of 0.25 of 10 steps, transformers gives 0, 1/3, 2/3 and 1."""
    assert [Schedule("linear", 1, 0.25 * 10, 10)(done) for done in range(3)] == [0.5, 1, 1]


def test_help_names_aliases_and_python_fields(parsers):
    text = " ".join(parsers["pretrain"].format_help().split())
    assert "Alias: --learning-rate." in text.replace("- ", "-")
    for field in dataclasses.fields(gb.Masked):
        assert (f"Masked({field.name}=...)" in text) == bool(field.metadata["flag"])


def test_the_page_lists_the_aliases_of_the_code():
    rows = [line for line in PAGE.splitlines() if line.startswith("| `--")]
    assert rows == [f"| `{each.theirs}` | `{next(iter(each.translations.values()), each.ours)}` |" for each in ALIASES]
