"""Greedy generation with released weights, from text to text.

In bfloat16 a near tie may fall either way, so there the texts are compared beforehand in float32.
"""

import json
from functools import partial

from benchmarks.sides import Inputs, Row, Turns

_COMPARED = 16


def row(name: str, rows: int, new_tokens: int, target: float) -> Row:
    forms = {form: partial(peer, name, rows, new_tokens, form) for form in ("eager", "compiled")}
    return Row(
        work=f"{name.partition('/')[2]}, greedy, {rows} prompt(s) of 16 words, {new_tokens} new tokens",
        target=target,
        sides={"ours": partial(ours, name, rows, new_tokens), **forms},
    )


def _prompts(rows: int, inputs: Inputs) -> list[str]:
    lines = (inputs.data / "lambada/lambada_test.jsonl").read_text().splitlines()[:rows]
    return [" ".join(json.loads(line)["text"].split()[:16]) for line in lines]


def ours(name: str, rows: int, new_tokens: int, inputs: Inputs, turns: Turns) -> None:
    import gptbert as gb

    model, prompts, exact = gb.load(inputs.model(name)), _prompts(rows, inputs), None
    if inputs.precision == "bfloat16":
        exact, model = model.generate(prompts, _COMPARED, temperature=0), model.on(precision="bfloat16")
    turns.begin()
    while True:
        texts = model.generate(prompts, new_tokens, temperature=0)
        turns.end(rows * new_tokens, exact or texts)


def peer(name: str, rows: int, new_tokens: int, form: str, inputs: Inputs, turns: Turns) -> None:
    import torch
    import transformers

    device = "cuda" if inputs.gpu else "cpu"
    model = transformers.AutoModelForCausalLM.from_pretrained(inputs.model(name), dtype=torch.float32).to(device)
    tokenizer = transformers.AutoTokenizer.from_pretrained(inputs.model(name), padding_side="left")
    tokenizer.pad_token, prompts, exact = tokenizer.eos_token, _prompts(rows, inputs), None
    options: dict[str, object] = {}

    def generate(count: int) -> list[str]:
        batch = tokenizer(prompts, padding=True, return_tensors="pt").to(device)
        ids = model.generate(
            **batch, max_new_tokens=count, do_sample=False, pad_token_id=tokenizer.eos_token_id, **options
        )
        return tokenizer.batch_decode(ids[:, batch["input_ids"].shape[1] :], skip_special_tokens=True)

    if inputs.precision == "bfloat16":
        exact, model = generate(_COMPARED), model.to(torch.bfloat16)
    if form == "compiled":  # with a static cache transformers compiles the step, as a CUDA graph on a GPU
        compiling = transformers.CompileConfig()
        compiling._compile_all_devices = True
        options |= {"cache_implementation": "static", "compile_config": compiling}
    turns.begin()
    while True:
        texts = generate(new_tokens)
        turns.end(rows * new_tokens, exact or texts)
