"""One device, eight under each kind of mesh, and two processes compute the same."""

import contextlib
import functools

import jax
import numpy as np
import pytest
import texts
import tiny
from processes import Hosts
from test_resuming import interrupt

import gptbert as gb
from gptbert.devices import mesh as meshes
from gptbert.store.weights import on_host


@pytest.fixture(scope="module")
def machines():
    with contextlib.ExitStack() as stack:
        sizes = {"one": (1, 1), "eight": (1, 8), "pair": (2, 2)}
        yield functools.cache(lambda name: stack.enter_context(contextlib.closing(Hosts(*sizes[name]))))


def run_of(family, corpus, out, **changes):
    return tiny.settings(family, corpus, out, steps=20, batch_size=6, lr=0.01, checkpoint_every=10, **changes)


def pretrain(*args, **changes):
    result = gb.pretrain(run_of(*args, **changes))
    kernel = result.model.params["backbone"]["layer_0"]["mlp"]["up"]["kernel"]
    share = kernel.addressable_data(0).size / kernel.size
    return result.summary() | {"params": on_host(result.model.params), "share": share}


@pytest.fixture(scope="module")
def alone(corpus, tmp_path_factory):
    return functools.cache(lambda family: gb.pretrain(run_of(family, corpus, tmp_path_factory.mktemp(family))))


MESHES = {
    "eight": ["data=8", "fsdp=8", "tensor=8", "data=2,fsdp=2,tensor=2"],
    "pair": ["data=4", "fsdp=4", "tensor=4", "fsdp=2,tensor=2"],
}
QUICK = [("gpt", "eight", "data=2,fsdp=2,tensor=2"), ("bert", "pair", "fsdp=4")]
CASES = [(family, name, mesh) for family in ("gpt", "bert") for name in MESHES for mesh in MESHES[name]]


@pytest.mark.parametrize(
    ("family", "name", "mesh"),
    [case if case in QUICK else pytest.param(*case, marks=pytest.mark.slow) for case in CASES],
)
def test_twenty_steps_with_dropout_give_the_same_losses(family, name, mesh, machines, alone, corpus, tmp_path):
    expected, (first, *others) = alone(family), machines(name).run(pretrain, family, corpus, tmp_path, mesh=mesh)
    assert expected.loss < tiny.losses(expected.out)[0] - 1
    np.testing.assert_allclose(tiny.losses(tmp_path), tiny.losses(expected.out), atol=1e-4)
    assert first["metrics"] == pytest.approx(expected.metrics, abs=1e-4) and first["tokens"] == expected.tokens
    assert first["flops"] == expected.flops > 0
    assert first["share"] == 1 / (first["mesh"]["fsdp"] * first["mesh"]["tensor"])
    for other in others:
        tiny.assert_trees_equal(other["params"], first["params"])
        assert (other["loss"], other["metrics"]) == (first["loss"], first["metrics"])
    for step in (None, 20):  # here there is one device
        tiny.assert_trees_equal(gb.load(tmp_path, step=step).params, first["params"])


def test_a_run_moves_from_one_device_to_two_hosts(machines, alone, corpus, tmp_path):
    interrupt(run_of("bert", corpus, tmp_path), 13)
    assert machines("pair").run(pretrain, "bert", corpus, tmp_path, mesh="fsdp=4")[0]["resumed_from"] == 10
    np.testing.assert_allclose(tiny.losses(tmp_path), tiny.losses(alone("bert").out), atol=1e-4)


def use(gpt, bert, text, mesh):
    writer, reader = gb.load(gpt, mesh=mesh), gb.load(bert, step=20).on(mesh)
    assert writer.execution.mesh.size == jax.device_count() == len(writer.params["tokens"]["embedding"].devices())
    prompts = ["the lazy ", "D3 s1", "a"]
    words = {
        "sampled": writer.generate(prompts, 6, top_k=5, seed=1),
        "searched": writer.generate(prompts, 4, beams=2),
        "filled": [guess["token"] for guess in reader.fill_mask(["the d[MASK]g"])[0][0]],
    }
    numbers = [
        *(each["log_probability"] for each in writer.score(["dog", "fox jumps", "river"], "the ")),
        *reader.embed(prompts).vectors.ravel(),
        gb.evaluate(gb.Evaluate(model=writer, task="causal", data=text, seq_len=16)).metrics["loss"],
    ]
    return words, numbers


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "mesh"), [("pair", "fsdp=2,tensor=2"), pytest.param("eight", "data=8", marks=pytest.mark.slow)]
)
def test_generation_and_evaluation_use_the_mesh(name, mesh, machines, alone, corpus):
    inputs = (alone("gpt").out, alone("bert").out, corpus / "000.txt")
    words, numbers = use(*inputs, None)
    for found in machines(name).run(use, *inputs, mesh):
        assert found[0] == words
        np.testing.assert_allclose(found[1], numbers, atol=1e-4)


def finetune(model, out, options):
    result = gb.finetune(gb.Finetune(model=model, out=out, batch_size=6, lr=0.01, log_every=1, seq_len=32, **options))
    return result.metrics, result.count, result.step, result.model_step


TAGGED = [{"tokens": ["a", animal, "ran"], "tags": ["O", "B-PET", "O"]} for animal in ("dog", "fox")] * 4
TASKS = {
    "classify": ("bert", {"keep": "best", "patience": 1, "epochs": 9}),
    "frozen": ("bert", {"freeze_backbone": True}),
    "tag": ("gpt", {"task": gb.Tag(), "train": TAGGED, "dev": TAGGED[:3]}),
    "complete": ("gpt", {"task": gb.Complete(template="{sentence}", target="{label}")}),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    "task", [each if each == "classify" else pytest.param(each, marks=pytest.mark.slow) for each in TASKS]
)
def test_fine_tuning_on_two_hosts_with_a_dev_set_of_one(task, machines, alone, tmp_path):
    """The last batch of an epoch has one row, so one host has none."""
    family, options = TASKS[task]
    data = {"train": texts.write_labelled(tmp_path / "t.tsv", 13), "dev": texts.write_labelled(tmp_path / "d.tsv", 1)}
    metrics, *counts = finetune(alone(family).out, tmp_path / "one", data | options)
    for found in machines("pair").run(
        finetune, alone(family).out, tmp_path / "two", data | options | {"mesh": "fsdp=4"}
    ):
        assert found == (pytest.approx(metrics, abs=1e-4, nan_ok=True), *counts)
    assert task != "classify" or counts[1] < 27  # it stopped early
    np.testing.assert_allclose(tiny.losses(tmp_path / "two"), tiny.losses(tmp_path / "one"), atol=1e-4)


def default_meshes():
    return [
        tuple(meshes.make_mesh(None, gib * 2**30, width).shape.values())
        for gib, width in [(1, 64), (7, 64), (99, 64), (99, 12)]
    ]


def test_the_default_mesh_divides_the_state_as_little_as_will_do(machines):
    assert machines("eight").run(default_meshes) == [[(8, 1, 1), (2, 4, 1), (1, 8, 1), (2, 4, 1)]]
