"""Mean-pooled vectors, from text to array. The peers sort short texts by length, into batches of 32."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from benchmarks.models import MINILM, MODERNBERT
from benchmarks.sides import FORMS, Inputs, Row, Turns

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


def _long_text(tokens: int, inputs: Inputs) -> str:
    import tokenizers
    from huggingface_hub import hf_hub_download

    file = (
        f"{inputs.model(MODERNBERT)}/tokenizer.json" if inputs.models else hf_hub_download(MODERNBERT, "tokenizer.json")
    )
    play = (inputs.data / "tinyshakespeare/input.txt").read_text()[: 8 * tokens]
    return play[: tokenizers.Tokenizer.from_file(file).encode(play, add_special_tokens=False).offsets[tokens - 3][1]]


def our_long_text(tokens: int, inputs: Inputs, turns: Turns) -> None:
    import gptbert as gb

    model, text = gb.load(inputs.model(MODERNBERT), precision=inputs.precision), _long_text(tokens, inputs)
    turns.begin()
    while True:
        turns.end(tokens, model.embed(text).vectors[0].tolist())


def peer_long_text(tokens: int, form: str, inputs: Inputs, turns: Turns) -> None:
    import torch
    import transformers

    name, text = inputs.model(MODERNBERT), _long_text(tokens, inputs)
    model = transformers.AutoModel.from_pretrained(name, dtype=getattr(torch, inputs.precision))
    forward, tokenizer = (
        torch.compile(model) if form == "compiled" else model,
        transformers.AutoTokenizer.from_pretrained(name),
    )
    turns.begin()
    with torch.inference_mode():
        while True:
            turns.end(tokens, forward(**tokenizer(text, return_tensors="pt"))[0][0].float().mean(0).tolist())


def long_row(tokens: int, target: float | None) -> Row:
    return Row(
        work=f"ModernBERT-base embeds one text of {tokens:,} tokens, warm",
        target=target,
        sides={
            "ours": partial(our_long_text, tokens),
            **{form: partial(peer_long_text, tokens, form) for form in FORMS},
        },
        agree=lambda one, other, exact: np.allclose(one, other, atol=1e-3 if exact else 0.2),
        turns=1,
    )
