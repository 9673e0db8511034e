"""Greedy generation with the released GPT-2, from text to text."""

import json
from functools import partial

from benchmarks.sides import Inputs, Row, Turns

_GPT2 = "openai-community/gpt2"


def row(rows: int, new_tokens: int, target: float) -> Row:
    forms = {form: partial(peer, rows, new_tokens, form) for form in ("eager", "compiled")}
    return Row(
        work=f"GPT-2, {rows} prompt(s) of 16 words, {new_tokens} new tokens",
        target=target,
        sides={"ours": partial(ours, rows, new_tokens), **forms},
        agree=_agree,
    )


def _agree(ours: tuple[bool, list[str]], theirs: tuple[bool, list[str]]) -> bool:
    """In bfloat16 a near tie may fall either way, and the texts part from there."""
    (rounded, one), (_, other) = ours, theirs
    alike = [a[:10] == b[:10] for a, b in zip(one, other, strict=True)]
    return sum(alike) >= 0.7 * len(alike) if rounded else one == other


def _prompts(rows: int, inputs: Inputs) -> list[str]:
    lines = (inputs.data / "lambada/lambada_test.jsonl").read_text().splitlines()[:rows]
    return [" ".join(json.loads(line)["text"].split()[:16]) for line in lines]


def ours(rows: int, new_tokens: int, inputs: Inputs, turns: Turns) -> None:
    import gptbert as gb

    model, prompts = gb.load(inputs.model(_GPT2), precision="bfloat16" if inputs.gpu else None), _prompts(rows, inputs)
    turns.begin()
    while True:
        turns.end(rows * new_tokens, (inputs.gpu, model.generate(prompts, new_tokens, temperature=0)))


def peer(rows: int, new_tokens: int, form: str, inputs: Inputs, turns: Turns) -> None:
    import torch
    import transformers

    device, dtype = ("cuda", torch.bfloat16) if inputs.gpu else ("cpu", torch.float32)
    model = transformers.GPT2LMHeadModel.from_pretrained(inputs.model(_GPT2), dtype=dtype).to(device)
    tokenizer = transformers.AutoTokenizer.from_pretrained(inputs.model(_GPT2), padding_side="left")
    tokenizer.pad_token, prompts = tokenizer.eos_token, _prompts(rows, inputs)
    options = {"max_new_tokens": new_tokens, "do_sample": False, "pad_token_id": tokenizer.eos_token_id}
    if form == "compiled":  # with a static cache transformers compiles the step, as a CUDA graph on a GPU
        compiling = transformers.CompileConfig()
        compiling._compile_all_devices = True
        options |= {"cache_implementation": "static", "compile_config": compiling}
    turns.begin()
    while True:
        batch = tokenizer(prompts, padding=True, return_tensors="pt").to(device)
        new = model.generate(**batch, **options)[:, batch["input_ids"].shape[1] :]
        turns.end(rows * new_tokens, (inputs.gpu, tokenizer.batch_decode(new, skip_special_tokens=True)))
