"""The tables of docs/parameters.md are what the code makes."""

import itertools
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
import tiny

import gptbert as gb
from gptbert.builtin import OBJECTIVES, TASKS
from gptbert.nn.network import parameter_shapes
from gptbert.store.weights import flatten

PAGE = (Path(__file__).parent.parent / "docs/parameters.md").read_text()
PARAMETERS = re.findall(r"^\| `(\w+/[\w/]+)` \| (\[.*?\]) \| (?:`(.*?)` )?\|", PAGE, re.M)
BATCHES = {
    task: dict(re.findall(r"`(\w+)` (\[.*?\])", keys))
    for task, keys in re.findall(r"^\| `(gb\..*?)` \| (.*?) \|", PAGE, re.M)
}
EXAMPLES = {
    gb.Classify: [("a dog", "x"), ("a fox", "y")],
    gb.MultiLabel: [("a dog", ["u", "v", "w"]), ("a fox", ["x", "y"])],
    gb.Regress: [("a dog", "a fox", 1.5), ("a fox", "a fox", 5.0)],
    gb.Choice: [("a", ["dog", "fox"], "dog"), ("a", ["dog", "fox"], "fox")],
    gb.Span: [{"question": "who", "context": "a dog", "answer": "dog"}] * 2,
    gb.Tag: [(["a", "dog"], ["O", "B-X"])] * 2,
    gb.Complete: [{"prompt": "a", "target": "dog"}] * 2,
    gb.Translate: [("a dog", "ein Hund")] * 2,
}


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gpt", {}),
        ("gpt", {"tied_output": False, "norm": "rms"}),
        ("bert", {"position_offset": 2, "segments": 3}),
        ("bert-modern", {}),
        ("gpt-modern", {"kv_heads": 1, "head_width": 4, "qk_norm": True}),
    ],
)
def test_the_parameter_tree(family, changes):
    config = tiny.arch(family, vocab_size=50, **changes)
    sizes = {"V": 50, "D": 16, "F": 24, "C": 5, "P": 32 + config.position_offset, "S": config.segments}
    sizes |= {"E": (size := config.head_width or 8), "Q": 2 * size, "K": (config.kv_heads or 2) * size}
    documented = {}
    for (path, shape, condition), layer in itertools.product(PARAMETERS, range(2)):
        if eval(condition or "True", vars(config) | {"N": layer}):
            documented[path := path.replace("_N", f"_{layer}")] = tuple(eval(shape, sizes))
            module, _, leaf = path.rpartition("/")
            biased = config.head_bias if module == "head/linear" else config.bias or module in ("pooler", "order")
            if biased and (leaf == "kernel" or (leaf == "scale" and config.norm != "rms")):
                documented[f"{module}/bias"] = documented[path][-1:]
    head = gb.Classify(labels=tuple("abcde")).head(config)
    head_shapes = jax.eval_shape(lambda: head.init(jax.random.key(0), jnp.zeros(16)))["params"]
    found = {path: leaf.shape for path, leaf in flatten(parameter_shapes(config) | {"head": head_shapes}).items()}
    assert found == documented


def test_every_built_in_task_has_its_batch_keys():
    assert {type(eval(task)) for task in BATCHES} == {*OBJECTIVES.values(), *TASKS.values()}


@pytest.mark.parametrize("name", BATCHES)
def test_the_batch_keys(name, corpus):
    task, documented = eval(name), BATCHES[name]
    family = {gb.Causal: "gpt", gb.Complete: "gpt", gb.TwoWay: "elmo", gb.Translate: "cove"}.get(type(task), "bert")
    if isinstance(task, gb.Objective):
        tokenizer = "wordpiece" if family == "elmo" else "bytes"
        settings = tiny.settings(family, corpus, objective=task, tokenizer=tokenizer, batch_size=3, seq_len=32)
    else:
        model = tiny.random_model(family, context=512)
        settings = gb.Finetune(model=model, task=task, train=EXAMPLES[type(task)] * 3, batch_size=3)
    batch = gb.dataset(settings).batch(0)
    if family == "bert":
        documented = documented | {"segments": documented["tokens"]}
    sizes = {"B": 3, "K": 2, "C": 5, "T": batch["tokens"].shape[-1], "M": 5}  # M: 15% of the text, rounded up
    assert {key: list(array.shape) for key, array in batch.items()} == {
        key: eval(shape, sizes) for key, shape in documented.items()
    }
