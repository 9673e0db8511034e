"""Mean-pooled MiniLM vectors, from text to array. The peers sort the texts by length, into batches of 32."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from benchmarks.recipes import MINILM
from benchmarks.sides import Inputs, Row, Turns

_ONNX, _TEXTS, _COMPARED = "Xenova/all-MiniLM-L6-v2", 1024, 16


def _timed(embed: Callable[[list[str]], np.ndarray], inputs: Inputs, turns: Turns) -> None:
    lines = (inputs.data / "stsb/dev.tsv").read_text("utf-8-sig").splitlines()[1 : _TEXTS + 1]
    texts = [line.split("\t")[7] for line in lines]
    turns.begin()
    while True:
        turns.end(_TEXTS, embed(texts)[:: _TEXTS // _COMPARED].tolist())


def ours(inputs: Inputs, turns: Turns) -> None:
    import gptbert as gb

    model = gb.load(inputs.model(MINILM), precision=inputs.precision)
    _timed(lambda texts: model.embed(texts, pooling="mean").vectors, inputs, turns)


def _in_sorted_batches(states_of: Callable[[dict[str, np.ndarray]], np.ndarray], inputs: Inputs, turns: Turns) -> None:
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(inputs.model(MINILM))

    def embed(texts: list[str]) -> np.ndarray:
        ids, vectors = tokenizer(texts)["input_ids"], []
        order = np.argsort(list(map(len, ids)))
        for indices in np.split(order, range(32, len(order), 32)):
            tokens = np.array([ids[i] + [0] * (len(ids[indices[-1]]) - len(ids[i])) for i in indices])
            real = (tokens > 0).astype(np.int64)
            states = states_of({"input_ids": tokens, "attention_mask": real, "token_type_ids": 0 * tokens})
            vectors.append(np.einsum("btd,bt->bd", states, (real / real.sum(1, keepdims=True)).astype(np.float32)))
        return np.concatenate(vectors)[np.argsort(order)]

    _timed(embed, inputs, turns)


def peer(form: str, inputs: Inputs, turns: Turns) -> None:
    import torch
    import transformers

    model = transformers.AutoModel.from_pretrained(inputs.model(MINILM), dtype=getattr(torch, inputs.precision))
    forward = torch.compile(model, dynamic=True) if form == "compiled" else model

    @torch.inference_mode()
    def states_of(batch: dict[str, Any]) -> np.ndarray:
        return forward(**{name: torch.tensor(array) for name, array in batch.items()})[0].float().numpy()

    _in_sorted_batches(states_of, inputs, turns)


def onnx(inputs: Inputs, turns: Turns) -> None:
    """It has no bfloat16 on a CPU, so it is always in float32."""
    import huggingface_hub
    import onnxruntime

    file = "onnx/model.onnx"
    path = inputs.model(f"{_ONNX}/{file}") if inputs.models else huggingface_hub.hf_hub_download(_ONNX, file)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    _in_sorted_batches(lambda batch: session.run(None, batch)[0], inputs, turns)


EMBEDDING = Row(
    work=f"MiniLM embeds {_TEXTS:,} STS-B sentences, warm; texts a second",
    target=1.2,
    sides={"ours": ours, "eager": partial(peer, "eager"), "compiled": partial(peer, "compiled"), "ONNX Runtime": onnx},
    agree=lambda one, other, exact: np.allclose(one, other, atol=1e-4 if exact else 5e-2),
)
