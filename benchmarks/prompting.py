"""Five-shot PIQA with one shared prompt. The peer, lm-eval on transformers, is handed our prompts."""

import json
from functools import partial

import numpy as np

from benchmarks.sides import Inputs, Row, Turns

_GPT2, _ITEMS = "openai-community/gpt2", 16


def ours(inputs: Inputs, turns: Turns) -> None:
    import gptbert as gb

    model = gb.load(inputs.model(_GPT2), precision=inputs.precision)
    settings = gb.Evaluate(
        model=model, task="piqa", data=inputs.data / "piqa", limit=_ITEMS, shots=5, shared_shots=True
    )
    turns.begin()
    while True:
        records = gb.evaluate(settings).records
        requests = [(each["prompts"][0], choice) for each in records for choice in each["choices"]]
        (inputs.scratch / "requests.json").write_text(json.dumps(requests))
        turns.end(_ITEMS, [value for each in records for value in each["log_probabilities"]])


def peer(form: str, inputs: Inputs, turns: Turns) -> None:
    import torch
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    model = HFLM(inputs.model(_GPT2), device="cpu", dtype=inputs.precision, batch_size=4)
    if form == "compiled":
        model.model.forward = torch.compile(model.model.forward, dynamic=True)
    pairs = json.loads((inputs.scratch / "requests.json").read_text())
    requests = [Instance("loglikelihood", {}, tuple(pair), number) for number, pair in enumerate(pairs)]
    turns.begin()
    while True:
        turns.end(_ITEMS, [value for value, _ in model.loglikelihood(requests, disable_tqdm=True)])


PIQA = Row(
    work=f"GPT-2 on {_ITEMS} items, five shared shots; items a second; compares prompt caching",
    target=3,
    sides={"ours": ours, "eager": partial(peer, "eager"), "compiled": partial(peer, "compiled")},
    agree=lambda one, other, exact: np.allclose(one, other, atol=2e-3, rtol=0 if exact else 0.05),
)
