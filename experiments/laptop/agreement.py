"""Do two doubtful scores come from our trainer? transformers runs the same recipes, on models that a laptop can repeat.

    python experiments/laptop/agreement.py mrpc_agreement   # BERT's recipe, from BERT-Tiny
    python experiments/laptop/agreement.py cola_agreement   # GPT-1's recipe, without pretraining

It needs the `peers` extra. The peer reads, initialises, batches, trains and scores without gptbert. On CoLA, both
sides use one vocabulary, which gptbert learns from the training set.
"""

import csv
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from papers import Arguments, tabulate

import gptbert as gb

EPOCHS, BATCH_SIZE, WEIGHT_DECAY, BETAS = 3, 32, 0.01, (0.9, 0.999)
BERT, BERT_LR = "google/bert_uncased_L-2_H-128_A-2", 1e-4
LAYERS, WIDTH, HEADS, CONTEXT, VOCABULARY = 2, 128, 2, 64, 4096
GPT_LR = 1.5e-3  # with the paper's, even scaled for the width, both libraries predict a single class
RECIPE: Any = {"epochs": EPOCHS, "batch_size": BATCH_SIZE, "weight_decay": WEIGHT_DECAY, "validate_every": 0}

BY_LENGTH = {"gptbert": False, "gptbert, grouped by length": True}  # the papers' scripts group

Row = tuple[Any, int]  # the input and its label
Scores = dict[str, float]


def rows(*paths: str) -> list[list[str]]:
    lines = [line for path in paths for line in Path(path).read_text("utf-8-sig").splitlines()]
    return list(csv.reader(lines, delimiter="\t", quoting=csv.QUOTE_NONE))


def descend(model: Any, examples: list[Row], loss: Callable[..., Any], options: Callable[[int, int], Any]) -> None:
    """`options` gives AdamW's learning rate, epsilon and weight decay from the steps done and the steps in all."""
    groups = [{"params": [each for each in model.parameters() if each.ndim == axes]} for axes in (2, 1)]
    optimizer = torch.optim.AdamW(groups, betas=BETAS, fused=True)
    loader = torch.utils.data.DataLoader(examples, BATCH_SIZE, shuffle=True, collate_fn=list)
    model.train()
    for done, batch in enumerate(batch for _ in range(EPOCHS) for batch in loader):
        now = options(done, EPOCHS * len(loader))
        optimizer.param_groups[0] |= now
        optimizer.param_groups[1] |= now | {"weight_decay": 0}
        inputs, labels = zip(*batch, strict=True)
        loss(inputs, torch.tensor(labels)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
    model.eval()


def probabilities(logits: Callable[[Any], Any], examples: list[Row]) -> np.ndarray:
    """Of class 1."""
    with torch.inference_mode():
        batches = torch.utils.data.DataLoader([each for each, _ in examples], BATCH_SIZE, collate_fn=list)
        return torch.cat([logits(batch).softmax(-1)[:, 1] for batch in batches]).numpy()


def area_under_roc(found: np.ndarray, labels: np.ndarray) -> float:
    """A weak model's Matthews correlation depends much on where its threshold falls. This measure has none."""
    return float((found[labels == 1, None] > found[labels == 0]).mean())


def bert_adam(done: int, steps: int) -> dict[str, float]:
    """BERT's optimiser has no bias correction, so these values cancel AdamW's."""
    warmup = steps // 10
    first, second = 1 - BETAS[0] ** (done + 1), (1 - BETAS[1] ** (done + 1)) ** 0.5
    lr = BERT_LR * (done / warmup if done < warmup else (steps - done) / (steps - warmup))
    return {"lr": lr * first / second, "eps": 1e-6 / second, "weight_decay": WEIGHT_DECAY * second / first}


def peer_mrpc(train_file: str, dev_file: str) -> Scores:
    tokenizer = transformers.BertTokenizer.from_pretrained(BERT)
    model = transformers.BertForSequenceClassification.from_pretrained(BERT, num_labels=2)
    train, dev = ([(row[3:], int(row[0])) for row in rows(file)[1:]] for file in (train_file, dev_file))

    def logits(pairs: Any) -> Any:
        first, second = map(list, zip(*pairs, strict=True))
        batch = tokenizer(first, second, padding=True, truncation=True, max_length=128, return_tensors="pt")
        return model(**batch).logits

    descend(model, train, lambda pairs, labels: torch.nn.functional.cross_entropy(logits(pairs), labels), bert_adam)
    return {"accuracy": float(np.equal(probabilities(logits, dev) > 0.5, [label for _, label in dev]).mean())}


def peer_cola(train_file: str, dev_files: list[str], tokenizer: gb.Tokenizer) -> Scores:
    start, extract = len(tokenizer), len(tokenizer) + 2  # the delimiter is between them
    sizes = {"n_layer": LAYERS, "n_embd": WIDTH, "n_head": HEADS, "n_positions": CONTEXT, "vocab_size": extract + 1}
    lm, head = transformers.OpenAIGPTLMHeadModel(transformers.OpenAIGPTConfig(**sizes)), torch.nn.Linear(WIDTH, 2)
    torch.nn.init.normal_(head.weight, std=0.02)
    torch.nn.init.zeros_(head.bias)
    classifier = torch.nn.Sequential(torch.nn.Dropout(0.1), head)
    train, dev = (
        [(torch.tensor([start, *tokenizer.encode(row[3])[: CONTEXT - 2], extract]), int(row[1])) for row in part]
        for part in (rows(train_file), rows(*dev_files))
    )

    def forward(sentences: Any) -> tuple[Any, ...]:
        """Padding comes last, where causal attention hides it."""
        ids = torch.nn.utils.rnn.pad_sequence(list(sentences), batch_first=True)
        states, last = lm.transformer(ids).last_hidden_state, torch.tensor([len(each) - 1 for each in sentences])
        return classifier(states[torch.arange(len(ids)), last]), ids, states, last

    def loss(sentences: Any, labels: Any) -> Any:
        logits, ids, states, last = forward(sentences)
        real = torch.arange(ids.shape[1] - 1) < last[:, None]
        each = torch.nn.functional.cross_entropy(lm.lm_head(states[:, :-1][real]), ids[:, 1:][real], reduction="none")
        lm_loss = (each / last.repeat_interleave(last)).sum() / len(ids)  # sentences count equally
        return torch.nn.functional.cross_entropy(logits, labels) + 0.5 * lm_loss

    def adamw(done: int, steps: int) -> dict[str, float]:
        lr = GPT_LR * min(done / steps / 0.002, 1) * (1 - done / steps)
        return {"lr": lr, "eps": 1e-8, "weight_decay": WEIGHT_DECAY}

    descend(torch.nn.ModuleList([lm, classifier]), train, loss, adamw)
    found, labels = probabilities(lambda sentences: forward(sentences)[0], dev), np.array([label for _, label in dev])
    # Of two classes, Matthews's correlation is Pearson's.
    matthews = float(np.corrcoef(found > 0.5, labels)[0, 1]) if (found > 0.5).std() else 0.0
    return {"matthews": matthews, "AUC": area_under_roc(found, labels)}


def compared(
    arguments: Arguments,
    name: str,
    peer: Callable[[], Scores],
    ours: dict[str, Any],
    scores: Callable[[gb.Result], Scores],
) -> gb.Table:
    def trial(library: str, seed: int, out: Any) -> Scores:
        if library == "transformers":
            torch.manual_seed(seed)
            return peer()
        return scores(gb.finetune(gb.Finetune(**RECIPE | ours, by_length=BY_LENGTH[library], seed=seed, out=out)))

    options: Any = {"seeds": arguments.seeds, "out": f"{arguments.out}/{name}", "keep_checkpoints": False}
    table = gb.sweep(trial, {"library": [*BY_LENGTH, "transformers"]}, skip_finished=True, **options)
    if arguments.seeds > 1 and all(cell.state == "done" for cell in table.cells):
        for arm, metric in itertools.product(BY_LENGTH, table.cells[0].metrics):
            table = table.noting(
                f"{arm}, minus transformers, {metric}: {table.difference(arm, 'transformers', metric)}."
            )
    return table


def mrpc(arguments: Arguments) -> gb.Table:
    arguments.require(*(names := ["mrpc/train.tsv", "mrpc/dev.tsv"]))
    train, dev = (f"{arguments.data}/{name}" for name in names)
    ours: Any = {"model": BERT, "task": gb.Classify(), "train": train, "dev": dev, "seq_len": 128}
    ours |= {"optimizer": "bert-adam", "lr": BERT_LR, "eps": 1e-6, "schedule": "linear", "warmup": 0.1}

    def scores(result: gb.Result) -> Scores:
        return {"accuracy": result.metrics["accuracy"]}

    table = compared(arguments, "mrpc_agreement", lambda: peer_mrpc(train, dev), ours, scores)
    return table.show(title="BERT-Tiny on MRPC's dev set")


def cola(arguments: Arguments) -> gb.Table:
    arguments.require(
        *(names := [f"cola/{part}.tsv" for part in ("in_domain_train", "in_domain_dev", "out_of_domain_dev")])
    )
    train, *dev = (f"{arguments.data}/{name}" for name in names)
    tokenizer = gb.train_tokenizer([{"text": row[3]} for row in rows(train)], "bpe", VOCABULARY, lowercase=True)
    arch = gb.preset("gpt1", layers=LAYERS, width=WIDTH, heads=HEADS, context=CONTEXT, vocab_size=len(tokenizer))
    ours: Any = {"arch": arch, "tokenizer": tokenizer, "task": gb.Classify(), "seq_len": CONTEXT}
    ours |= {"train": train, "dev": f"{arguments.data}/cola/*_dev.tsv"}
    ours |= {"optimizer": "adamw", "lr": GPT_LR, "schedule": "gpt1", "warmup": 0.002}

    def scores(result: gb.Result) -> Scores:
        _, labels, _, sentences = zip(*rows(*dev), strict=True)
        found = np.array([each["probabilities"]["1"] for each in result.model.predict(list(sentences))])
        return {"matthews": result.metrics["matthews"], "AUC": area_under_roc(found, np.array(labels, int))}

    table = compared(arguments, "cola_agreement", lambda: peer_cola(train, dev, tokenizer), ours, scores)
    return table.show(title="A small GPT-1, without pretraining, on CoLA's dev set")


if __name__ == "__main__":
    tabulate({"mrpc_agreement": (mrpc, False), "cola_agreement": (cola, False)}, seeds=8)
