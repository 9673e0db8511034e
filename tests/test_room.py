"""A run that cannot fit in memory is refused before any work, and one that fits never is."""

import dataclasses

import jax
import optax
import pytest
import tiny

import gptbert as gb
from gptbert.cli.main import main
from gptbert.devices import chips
from gptbert.recipes.planning import planned_step
from gptbert.train import room

EXAMPLES = [("a lazy dog", "dog"), ("a quick fox", "fox")]


@pytest.fixture
def memory(monkeypatch):
    """Sets the device's memory, in bytes."""
    return lambda size: monkeypatch.setattr(room, "capacity_of", lambda device: size)


@pytest.fixture
def no_tokenising(monkeypatch):
    def refuse(*args, **options):
        raise AssertionError("text was tokenised")

    for name in ("pretraining.vocabulary_for", "finetuning.train_vocabulary", "pretraining.open_streams"):
        monkeypatch.setattr(f"gptbert.recipes.{name}", refuse)
    monkeypatch.setattr("gptbert.recipes.labelled.LabelledExamples.encode", refuse)


@pytest.mark.parametrize(
    ("command", "flags", "cause"),
    [
        ("pretrain", "--batch-size 1000000000", "Lower batch_size"),
        ("pretrain", "--seq-len 10000000 --context 10000000", "Lower seq_len"),
        ("pretrain", "--width 1000000", "width of 1,000,000"),
        ("pretrain", "--width 1000000000000", "width is 1000000000000"),
        ("pretrain", "--batch-size 100000 --microbatches 1", "Raise microbatches"),
        ("finetune", "--batch-size 1000000000", "Lower batch_size"),
        ("finetune", "--seq-len 10000000 --context 10000000", "context of 10,000,000"),
        ("finetune", "--width 1000000", "width of 1,000,000"),
    ],
)
def test_a_command_stops_before_it_tokenises(command, flags, cause, corpus, tmp_path, memory, no_tokenising, capsys):
    memory(16 * 2**30)
    (table := tmp_path / "train.tsv").write_text("text\tlabel\na dog\tdog\na fox\tfox\n")
    data = ["--data", str(corpus)] if command == "pretrain" else ["--train", str(table)]
    with pytest.raises(SystemExit) as ended:
        main([command, "--arch", "gpt-tiny", *data, "--out", str(tmp_path / "run"), *flags.split()])
    assert ended.value.code == 2 and cause in capsys.readouterr().err


def test_trained_weights_are_refused_by_this_machines_own_memory(corpus, tmp_path, no_tokenising):
    with pytest.raises(gb.UsageError, match="Lower batch_size"):
        gb.pretrain(tiny.settings("gpt", corpus, tmp_path, model=tiny.random_model("gpt"), batch_size=10**12))


def test_a_containers_limit_counts(tmp_path, monkeypatch):
    monkeypatch.setattr(chips, "_CONTAINER_LIMITS", [limit := tmp_path / "memory.max"])
    whole = chips.capacity_of(jax.devices()[0])
    for text, expected in {"max\n": whole, "1000000\n": 10**6}.items():
        limit.write_text(text)
        assert chips.capacity_of(jax.devices()[0]) == expected


def test_a_trainer_asks_for_no_batch_that_cannot_fit(tmp_path):
    class Huge(gb.Dataset):
        batch_size = 10**12

        def batch(self, step):
            raise AssertionError("a batch was built")

    settings = gb.Training(model=tiny.random_model("gpt"), out=tmp_path)
    with pytest.raises(gb.UsageError, match="batch of 1,000,000,000,000"):
        gb.Trainer(settings, gb.Causal(), Huge(), steps=1).run()


def test_fine_tuning_is_judged_by_its_examples_and_not_by_seq_len(tmp_path, memory):
    memory(2 * 2**20)
    options = {"model": tiny.random_model("bert", context=4096), "seq_len": 4096, "batch_size": 2, "epochs": 1}
    assert gb.finetune(gb.Finetune(train=EXAMPLES, out=tmp_path / "short", **options)).step == 1
    long = [(text * 400, label) for text, label in EXAMPLES]
    with pytest.raises(gb.UsageError, match="activations"):
        gb.finetune(gb.Finetune(train=long, out=tmp_path / "long", **options))
    assert not (tmp_path / "long/run.json").exists()


def test_a_smaller_machine_prepares_inspects_and_opens_a_run_but_does_not_extend_it(corpus, tmp_path, memory):
    first = gb.pretrain(settings := tiny.settings("gpt", corpus, tmp_path / "run"))
    memory(1000)
    assert gb.pretrain(settings).loss == first.loss
    elsewhere = dataclasses.replace(settings, out=tmp_path / "new")
    assert gb.prepare(elsewhere) and gb.inspect(elsewhere) and gb.dataset(elsewhere).batch(0)
    with pytest.raises(gb.UsageError, match="needs more than"):
        gb.pretrain(dataclasses.replace(settings, steps=9))
    assert gb.pretrain(settings).loss == first.loss


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("family", "sizes", "options"),
    [
        ("gpt", {}, {"batch_size": 256, "microbatches": 1, "remat": True}),
        ("gpt", {"width": 512}, {"freeze": ("^backbone/",)}),
        slow("gpt", {"width": 512}, {}),
        slow("gpt", {"width": 512}, {"optimizer": optax.sgd}),
        slow("gpt", {"width": 512}, {"optimizer": "muon"}),
        slow("gpt", {"context": 2048}, {"seq_len": 2048, "batch_size": 1}),
        slow("bert", {"layers": 6}, {"batch_size": 256, "microbatches": 1, "scan": True}),
        slow("bert", {}, {"batch_size": 256, "microbatches": 1, "precision": "bfloat16"}),
        slow("bert", {}, {"batch_size": 2**18, "microbatches": 2**16}),
        slow("lstm", {}, {"batch_size": 256, "microbatches": 1}),
    ],
)
def test_the_bound_is_below_what_the_compiler_needs(family, sizes, options):
    settings = tiny.settings(family, (), arch=tiny.arch(family, **sizes), **options)
    step = planned_step(settings, jax.devices())
    network, shape = step.config.network, (1, settings.seq_len)
    chosen = (network.execution, settings.batch_size, shape, step.config.microbatches)
    demands = room.Demand.of_settings(settings, network.config), room.Demand(settings, network.config, None, *chosen)
    early, late = (sum(each.parts().values()) for each in demands)
    assert early <= late <= gb.plan(settings).bytes_per_device


def test_plan_answers_for_runs_that_are_far_too_large():
    for options, advice in [({"batch_size": 10**20}, "--batch-size"), ({"arch": tiny.arch("gpt", width=2**30)}, "GiB")]:
        found = gb.plan(tiny.settings("gpt", (), **options))
        assert not found.fits and advice in found.advice[0]
    with pytest.raises(gb.UsageError, match="seq_len is 10,000,000"):
        gb.plan(gb.Pretrain(arch=gb.preset("gpt2-small", context=10**7)))
