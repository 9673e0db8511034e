"""Training speed beside transformers, in one process, on whichever device is present.

    python benchmarks/training.py [ROW ...]

Ours runs through `gptbert.pretrain` on real text, and its speed is read from metrics.jsonl. The peer takes its turns
inside that run's callback, so the two alternate. They start from the same weights and read the same batches, which
the peer finds already on its device. Before any timing, both must give the same loss on the first batch.
"""

import dataclasses
import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.36")  # the two libraries share one GPU

import jax
import numpy as np
import torch
import transformers

import gptbert as gb
from gptbert.demo.text import docstrings
from gptbert.hub.configs import read_config
from gptbert.hub.importing import read_params
from gptbert.hub.tensors import Naming
from gptbert.training.pretraining import pretraining_job
from gptbert.training.running import make_program
from gptbert.training.validating import mean_losses

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
TURNS, STEPS_IN_TURN = (5, 20) if ON_GPU else (3, 1)


@dataclasses.dataclass(frozen=True)
class Row:
    family: str
    batch_size: int
    seq_len: int
    dropout: float
    attention_dropout: float


CPU_ROWS = {"gpt2": Row("gpt", 2, 512, 0.0, 0.0), "bert": Row("bert", 8, 128, 0.1, 0.1)}
GPU_ROWS = {
    "gpt2": Row("gpt", 32, 1024, 0.0, 0.0),
    "bert-128": Row("bert", 256, 128, 0.1, 0.0),
    "bert-512": Row("bert", 64, 512, 0.1, 0.0),
    "bert-128-attention-dropout": Row("bert", 256, 128, 0.1, 0.1),
}


def peer_model(row: Row) -> Any:
    torch.manual_seed(0)
    if row.family == "gpt":
        rates = {"resid_pdrop": row.dropout, "embd_pdrop": row.dropout, "attn_pdrop": row.attention_dropout}
        return transformers.GPT2LMHeadModel(
            transformers.GPT2Config(**rates, use_cache=False, attn_implementation="sdpa")
        )
    rates = {"hidden_dropout_prob": row.dropout, "attention_probs_dropout_prob": row.attention_dropout}
    return transformers.BertForPreTraining(transformers.BertConfig(**rates, attn_implementation="sdpa"))


def peer_inputs(batch: dict[str, np.ndarray]) -> dict[str, Any]:
    real = np.arange(batch["tokens"].shape[1]) < batch["lengths"][:, None]
    if "chosen" in batch:
        labels, (rows, ranks) = np.full_like(batch["tokens"], -100), np.nonzero(batch["scored"])
        labels[rows, batch["chosen"][rows, ranks]] = batch["targets"][rows, ranks]
        order = np.where(batch["labelled"], batch["labels"], -100)
        arrays = {"attention_mask": real, "token_type_ids": batch["segments"], "next_sentence_label": order}
    else:
        labels = np.where(real, batch["targets"], -100)
        arrays = {"shift_labels": labels}
    arrays |= {"input_ids": batch["tokens"], "labels": labels}
    return {name: torch.tensor(array, dtype=torch.long, device=DEVICE) for name, array in arrays.items()}


def peer_trainer(model: Any, batches: list[dict[str, Any]]) -> Callable[[Any, int], float]:
    """A function that takes some steps with a form of the model, and returns the seconds for each."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, weight_decay=0.01, fused=True)

    def train(forward: Any, steps: int) -> float:
        start = time.perf_counter()
        for inputs in batches[:steps]:
            with torch.autocast(DEVICE, torch.bfloat16, enabled=ON_GPU):
                loss = forward(inputs)
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
            optimizer.step()
            optimizer.zero_grad()
        loss.item()
        return (time.perf_counter() - start) / steps

    return train


def measure(row: Row, corpus: Path, out: Path) -> dict[str, Any]:
    peer = peer_model(row)
    source = peer.config.to_dict()
    tensors = {name: tensor.numpy().copy() for name, tensor in peer.state_dict().items()}
    naming = Naming(source["model_type"], "LMHeadModel" if row.family == "gpt" else "ForPreTraining")
    config, params = read_params(tensors, read_config(source, "the peer"), naming, {"lm"}, None, "the peer")
    tokenizer = gb.train_tokenizer(corpus, "bpe" if row.family == "gpt" else "wordpiece", config.vocab_size)
    shape: dict[str, Any] = {"batch_size": row.batch_size, "seq_len": row.seq_len, "steps": (TURNS + 1) * STEPS_IN_TURN}
    settings = gb.Pretrain(
        model=gb.Model(config, params, tokenizer), data=corpus, holdout=0, optimizer="adamw", microbatches=1, **shape
    )
    job = pretraining_job(settings)
    batches = [job.batch(step) for step in range(STEPS_IN_TURN)]
    inputs = [peer_inputs(batch) for batch in batches]

    our_loss = mean_losses(make_program(settings, job), params, batches[:1], row.batch_size)[0]["loss"]
    with torch.no_grad(), torch.autocast(DEVICE, torch.bfloat16, enabled=ON_GPU):
        peer_loss = peer.to(DEVICE).eval()(**inputs[0]).loss.item()
    if abs(our_loss - peer_loss) > (1e-2 if ON_GPU else 1e-4):
        sys.exit(f"The two sides compute different things: losses {our_loss} and {peer_loss}.")

    torch.cuda.empty_cache()

    def eager(inputs: dict[str, Any]) -> Any:
        return peer(**inputs).loss

    torch.compiler.reset()
    train, forms = peer_trainer(peer.train(), inputs), {"eager": eager, "compiled": torch.compile(eager)}

    if ON_GPU:  # there the eager form does not fit beside ours
        del forms["eager"]

    def peer_turn(model: gb.Model, step: int) -> dict[str, float]:
        return {name: train(forward, STEPS_IN_TURN) for name, forward in forms.items()}

    every: dict[str, Any] = {"log_every": STEPS_IN_TURN, "callback_every": STEPS_IN_TURN, "checkpoint_every": 0}
    gb.pretrain(dataclasses.replace(settings, out=out, callback=peer_turn, **every))
    entries = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    turns = [entry for entry in entries if entry["step"] > STEPS_IN_TURN]  # the first turn compiles
    tokens = statistics.mean(int(batch["lengths"].sum()) for batch in batches)
    speeds = {
        name: [tokens / turn[key] for turn in turns]
        for name, key in {"ours": "seconds", **{f: f for f in forms}}.items()
    }
    medians = {name: statistics.median(values) for name, values in speeds.items()}
    return {
        **dataclasses.asdict(row),
        "tokens_per_second": {name: round(value) for name, value in medians.items()},
        "range": {name: [round(min(values)), round(max(values))] for name, values in speeds.items()},
        "ratio": round(medians["ours"] / max(medians[form] for form in forms), 3),
        "first_loss": [round(our_loss, 5), round(peer_loss, 5)],
    }


def main(names: list[str]) -> None:
    rows = GPU_ROWS if ON_GPU else CPU_ROWS
    if (jax.default_backend() == "gpu") != ON_GPU or jax.device_count() > 1:
        sys.exit("JAX and PyTorch must both see the same single device.")
    if not set(names) <= rows.keys():
        sys.exit(f"The rows on this device are {', '.join(rows)}.")
    device = torch.cuda.get_device_name() if ON_GPU else f"{os.cpu_count()} CPU cores"
    print(f"{device}; jax {jax.__version__}, torch {torch.__version__}, transformers {transformers.__version__}")
    with tempfile.TemporaryDirectory() as scratch:
        packages: dict[str, str] = {}
        for text, package in docstrings():
            packages[package] = packages.get(package, "") + text + "\n"
        corpus = Path(scratch, "corpus.jsonl")
        corpus.write_text("".join(json.dumps({"text": text}) + "\n" for text in packages.values()))
        for name in names or rows:
            print(name, json.dumps(measure(rows[name], corpus, Path(scratch, name))), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
