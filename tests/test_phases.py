"""Branches, token budgets, and continued pretraining that never reads its data again."""

import collections
import dataclasses
import json
import math
import shutil

import numpy as np
import pytest
import texts
import tiny
from hypothesis import given, settings
from hypothesis import strategies as st
from test_resuming import interrupt, without_speeds

import gptbert as gb
from gptbert.cli.main import main
from gptbert.data.tokens.phases import Reading
from gptbert.devices.sharding import state_shardings
from gptbert.recipes.finetuning import LabelledDataset
from gptbert.store.checkpoints import read_tree, saved_steps


@pytest.fixture(scope="module")
def sources(corpus, tmp_path_factory):
    other = tmp_path_factory.mktemp("digits")
    for name in range(4):
        (other / f"{name}.txt").write_text("".join(map(str, np.random.default_rng(name).integers(0, 10, 8000))))
    return corpus, other


def usual(sources, out, **changes):
    chosen = {
        "weights": (3, 1),
        "steps": 10,
        "seed": 3,
        "schedule": "wsd",
        "warmup": 0.2,
        "lr": 0.01,
        "keep_steps": (4, 9),
    }
    return tiny.settings("gpt", list(sources), out, **chosen | changes)


@pytest.fixture(scope="module")
def trunk(sources, tmp_path_factory):
    return gb.pretrain(usual(sources, tmp_path_factory.mktemp("trunk")))


def read(settings, steps):
    data = gb.dataset(settings)
    return [tuple(row) for step in steps for row in data.batch(step)["tokens"].tolist()]


def is_digits(row):
    return sum(map(str.isdigit, gb.load_tokenizer("bytes").tokens(row))) > 12


def of_each_source(rows):
    return [[row for row in rows if is_digits(row) == digits] for digits in (False, True)]


@pytest.mark.parametrize("step", [4, 9])
def test_an_unchanged_branch_equals_its_trunk_bit_for_bit(step, sources, trunk, tmp_path):
    bare = gb.Pretrain(branch_from=trunk.out, branch_step=step, out=tmp_path / "bare")
    repeated = dataclasses.replace(usual(sources, tmp_path / "repeated"), branch_from=trunk.out, branch_step=step)
    for branch in map(gb.pretrain, (bare, repeated)):
        tiny.assert_trees_equal(branch.model.params, trunk.model.params)
        assert without_speeds(branch.out) == without_speeds(trunk.out)[step:]
        assert (branch.tokens, branch.flops, branch.metrics) == (trunk.tokens, trunk.flops, trunk.metrics)


def test_a_branch_resumes_and_counts_as_finished_without_its_trunk(trunk, tmp_path):
    copy = shutil.copytree(trunk.out, tmp_path / "trunk")
    branch = gb.Pretrain(branch_from=copy, branch_step=4, checkpoint_every=3, out=tmp_path / "branch")
    interrupt(branch, 7)
    with pytest.raises(gb.UsageError, match="parent"):
        gb.pretrain(dataclasses.replace(branch, branch_step=9))
    shutil.rmtree(copy)
    resumed, again = (gb.pretrain(branch) for _ in range(2))
    assert (resumed.resumed_from, again.resumed_from) == (6, 10)
    tiny.assert_trees_equal(again.model.params, trunk.model.params)


def test_a_branch_can_be_the_decay(sources, trunk, tmp_path):
    stable = gb.pretrain(usual(sources, tmp_path / "stable", schedule="constant", steps=8, warmup=2, keep_steps=()))
    decay = gb.pretrain(gb.Pretrain(branch_from=stable.out, schedule="wsd", steps=10, out=tmp_path / "decay"))
    tiny.assert_trees_equal(decay.model.params, trunk.model.params)
    assert [entry["lr"] for entry in tiny.log(trunk.out)] == pytest.approx([0.005, *[0.01] * 8, 0.005])
    # A fifth of 9 steps would begin before the branch does.
    short = gb.pretrain(gb.Pretrain(branch_from=stable.out, schedule="wsd", steps=9, out=tmp_path / "short"))
    assert [entry["lr"] for entry in tiny.log(short.out)] == [0.01]
    middle = gb.pretrain(gb.Pretrain(branch_from=stable.out, steps=9, out=tmp_path / "middle"))
    late = gb.pretrain(gb.Pretrain(branch_from=middle.out, schedule="wsd", steps=12, out=tmp_path / "late"))
    assert [entry["lr"] for entry in tiny.log(late.out)] == pytest.approx([0.01, 0.01, 0.005])  # still a fifth
    shape = {"schedule": "wsd", "steps": 12, "cooldown": 4, "cooldown_shape": "sqrt"}
    curved = gb.pretrain(gb.Pretrain(branch_from=stable.out, out=tmp_path / "curved", **shape))
    assert [entry["lr"] for entry in tiny.log(curved.out)] == pytest.approx(
        [0.01 * (1 - math.sqrt(t / 4)) for t in range(4)]
    )


def test_a_chain_of_branches_changes_the_mixture_and_the_batch_and_repeats_nothing(sources, trunk, tmp_path):
    second = gb.Pretrain(branch_from=trunk.out, weights=(1, 1), steps=14, out=tmp_path / "second")
    gb.pretrain(second)
    third = gb.Pretrain(branch_from=second.out, data=sources[1], batch_size=6, steps=20)
    rows = read(usual(sources, None), range(10)) + read(second, range(10, 14)) + read(third, range(14, 20))
    found = of_each_source(rows)
    assert list(map(len, found)) == [30 + 8, 10 + 8 + 36]
    for one, unbroken in zip(found, of_each_source(read(usual(sources, None), range(60))), strict=True):
        assert one == unbroken[: len(one)]


@pytest.mark.parametrize("changes", [{}, {"holdout": 0}, {"seq_len": 8}])
def test_a_branch_says_if_it_cannot_read_on(changes, trunk, capsys):
    gb.dataset(gb.Pretrain(branch_from=trunk.out, steps=12, **changes))
    assert ("starts afresh" in capsys.readouterr().err) == bool(changes)


def test_resuming_with_other_weights_reads_on_in_each_source(sources, tmp_path):
    interrupt(usual(sources, tmp_path, checkpoint_every=5, keep_steps=()), 6)
    changed = usual(sources, tmp_path, weights=(1, 1), allow_changes=True, keep_steps=())
    assert gb.pretrain(changed).resumed_from == 5
    found = of_each_source(read(changed, range(10)))
    assert list(map(len, found)) == [15 + 10, 5 + 10]
    for one, unbroken in zip(found, of_each_source(read(usual(sources, None), range(20))), strict=True):
        assert one == unbroken[: len(one)]


def test_continued_pretraining_reads_on_from_a_folder_a_result_a_copy_or_a_checkpoint(sources, trunk, tmp_path):
    def onward(model, **changes):
        return read(usual(sources, None, model=model, **changes), range(10))

    unbroken = read(usual(sources, None), range(20))
    trunk.model.save(tmp_path / "copy")
    trunk.model.export(tmp_path / "exported")
    assert gb.load(tmp_path / "exported").corpus_positions == gb.load(trunk.out).corpus_positions != {}
    assert onward(trunk.out) == onward(trunk.model) == onward(tmp_path / "copy") == unbroken[40:]
    assert onward(gb.load(trunk.out, step=4)) == unbroken[16:56]
    others = [onward(trunk.out, seed=seed) for seed in (0, 1)]
    assert others[0] != others[1] and not {*others[0], *others[1]} & set(unbroken[:40])
    assert not {row[:12] for row in onward(trunk.out, seq_len=17)} & {row[:12] for row in unbroken[:40]}


PHASES = st.lists(
    st.tuples(st.integers(1, 9), st.integers(1, 5), st.integers(1, 4), st.integers(0, 1)), min_size=1, max_size=4
)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(PHASES, st.integers(3, 30))
def test_every_source_ends_an_epoch_before_it_repeats_a_window(phases, windows):
    listed, step, seen = [], 0, collections.defaultdict(list)
    for steps, size, weight, seed in phases:
        shape = {"batch_size": size, "ramp_steps": 3, "ramp_from": 1, "length": 8}
        listed.append({"step": step, "seed": seed, "weights": {"a": weight, "b": 2}, **shape})
        step += steps
    reading = Reading({}, listed)
    for done in range(step):
        for name, position, _, counts in reading.rows(done, np.arange(reading.at(done).size(done))):
            seen[name] += position.in_order(counts, windows, 2**25).tolist()
    for name, counts in seen.items():
        assert len(set(counts)) == len(counts) == reading.positions(step)[name]["count"]
        assert [count // windows for count in counts] == [number // windows for number in range(len(counts))]
    assert reading.tokens(step) == 8 * sum(map(len, seen.values()))


def test_a_branch_changes_the_context_the_attention_and_the_objective(corpus, tmp_path):
    arch = tiny.arch("gpt", layers=1, positions="rope")
    first = gb.pretrain(tiny.settings("gpt", corpus, tmp_path / "first", arch=arch, steps=2))
    flags = [
        "--attention",
        "bidirectional",
        "--context",
        "48",
        "--seq-len",
        "48",
        "--sentence-task",
        "none",
        "--lr",
        "0",
    ]
    for _ in range(2):
        main(["pretrain", "--branch-from", str(first.out), *flags, "--steps", "3", "--out", str(tmp_path / "second")])
    model, known = gb.load(tmp_path / "second"), len(first.model.tokenizer)
    assert (model.config.context, model.config.family) == (48, "bert") and "mask_loss" in tiny.log(tmp_path / "second")[
        0
    ]
    tiny.assert_trees_equal(model.params["backbone"], first.model.params["backbone"])

    def moments(run, step):
        return read_tree(
            run / "checkpoints", step, "optimizer", lambda tree: state_shardings(tree, model.execution.mesh)
        )

    before, after = moments(first.out, 2), moments(tmp_path / "second", 3)
    assert (
        after["0:count"] == 3
        and (after["0:nu:tokens:embedding"][:known] >= 0.97 * before["0:nu:tokens:embedding"]).all()
    )
    main(
        [
            "pretrain",
            "--branch-from",
            str(tmp_path / "second"),
            "--mask-rate",
            "0.3",
            "--steps",
            "4",
            "--out",
            str(tmp_path / "third"),
        ]
    )
    task = json.loads((tmp_path / "third/run.json").read_text())["configuration"]["task"]
    assert (task["rate"], task["sentence_task"]) == (0.3, "none")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"branch_step": 5}, r"no checkpoint of step 5.*\[4, 9, 10\]"),
        ({}, "give more than 10 steps"),
        ({"steps": 12, "optimizer": "muon"}, "state of its trunk's optimiser"),
        ({"steps": 12, "arch": tiny.arch("gpt", layers=1)}, "layers"),
        ({"steps": 12, "tokenizer": "bpe"}, "leave tokenizer out"),
    ],
)
def test_what_a_branch_cannot_do_is_refused(changes, message, trunk, tmp_path):
    with pytest.raises(gb.UsageError, match=message):
        gb.pretrain(gb.Pretrain(branch_from=trunk.out, out=tmp_path, **changes))


def test_a_branch_finds_its_trunks_data_from_another_directory_and_notices_a_change(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    texts.write_documents(tmp_path / "text", 3, 20)
    first = tiny.settings("gpt", "text", "trunk", steps=1, holdout=0)
    rows, branch = read(first, [1]), gb.Pretrain(branch_from=gb.pretrain(first).out, steps=2)
    monkeypatch.chdir(tmp_path / "trunk")
    assert read(branch, [1]) == rows
    (tmp_path / "text/000.txt").write_text("Another text altogether. " * 20)
    with pytest.raises(gb.UsageError, match="has changed since"):
        gb.dataset(branch)


def test_tokens_give_arms_equal_budgets(sources, trunk, tmp_path):
    def steps(**changes):
        return gb.dataset(
            gb.Pretrain(arch=tiny.arch("gpt"), tokenizer="bytes", data=sources[0], tokens=1280, **changes)
        ).steps

    assert [steps(batch_size=4, seq_len=16), steps(batch_size=5, seq_len=32), steps(batch_size=3, seq_len=16)] == [
        20,
        8,
        27,
    ]
    assert steps(batch_size=4, seq_len=16, ramp_steps=3) == 22  # 1, 2 and 3 sequences, and then 4
    branch = gb.pretrain(gb.Pretrain(branch_from=trunk.out, tokens=1024, keep_tokens=(700,), keep_last=1, out=tmp_path))
    assert (branch.step, branch.tokens) == (16, 1024) and saved_steps(tmp_path / "checkpoints") == [11, 16]
    with pytest.raises(gb.UsageError, match="steps or tokens"):
        gb.Pretrain(arch="gpt-tiny", steps=1000, tokens=1e6)


def test_padding_does_not_count_in_a_budget(tmp_path):
    (tmp_path / "short.txt").write_text("\n".join(f"A dog {n}. It ran." for n in range(2000)))
    shape = {"batch_size": 32, "seq_len": 32, "documents": "line", "tokens": 30_000}
    data = gb.dataset(gb.Pretrain(arch=tiny.arch("bert"), tokenizer="bytes", data=tmp_path / "short.txt", **shape))
    real = sum(data.batch(step)["lengths"].sum() for step in range(data.steps))
    assert real == pytest.approx(30_000, rel=0.05) and data.steps * 32 * 32 > 40_000


def test_a_trainers_branch_has_its_trunks_weights_whatever_model_it_is_given(sources, trunk, tmp_path):
    class Repeated(gb.Dataset):
        batch_size = 4

        def batch(self, step):
            return data.batch(0)

    data = gb.dataset(usual(sources, None))
    settings = gb.Training(branch_from=trunk.out, lr=0, weight_decay=0, out=tmp_path / "branch")
    found = gb.Trainer(settings, data.task, Repeated(), steps=11, model=data.model).run()
    tiny.assert_trees_equal(found.model.params, trunk.model.params)
    with pytest.raises(gb.UsageError, match="give branch_from both"):
        gb.Trainer(dataclasses.replace(settings, out=tmp_path / "other"), data.task, data, steps=11, model=data.model)


def test_a_branch_holds_out_nothing_that_its_trunk_trained_on(sources, trunk, tmp_path):
    def branch(name, **changes):
        return gb.pretrain(gb.Pretrain(branch_from=trunk.out, steps=11, out=tmp_path / name, **changes))

    one = sources[1] / "0.txt"
    for changes in ({"data": list(sources)}, {"holdout": 0.2}, {"data": one}, {"validation": one}):
        with pytest.raises(gb.UsageError, match="is not held out"):
            branch("regrouped", **changes)
    with pytest.raises(gb.UsageError, match="is not held out"):
        gb.dataset(tiny.settings("gpt", list(sources), model=trunk.out))
    assert branch("one", data=sources[1]).best_step == 11
    assert branch("unvalidated", data=list(sources), holdout=0).best_step is None


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"arch": "gpt-small"}, "layers"),
        ({"warmup": 5}, "warmup counts from the trunk's start"),
        ({"ramp_steps": 5}, "ramp_steps counts from the trunk's start"),
        ({"optimizer": "lamb"}, "its trunk's optimiser, adamw"),
    ],
)
def test_a_setting_that_a_branch_would_ignore_is_refused(changes, message, trunk, tmp_path):
    with pytest.raises(gb.UsageError, match=message):
        gb.pretrain(gb.Pretrain(branch_from=trunk.out, steps=20, out=tmp_path, **changes))


def test_a_model_that_a_branch_would_ignore_is_refused(trunk, tmp_path):
    def start(model, **changes):
        return gb.dataset(gb.Pretrain(branch_from=trunk.out, model=model, steps=20, out=tmp_path, **changes)).model

    early, last = gb.load(trunk.out, step=4), gb.load(trunk.out)
    for model in (early, last.add_tokens(["<new>"])):
        with pytest.raises(gb.UsageError, match="starts from step 10 "):
            start(model)
    for model in (early, last):
        tiny.assert_trees_equal(start(model, branch_step=4).params, early.params)


def test_every_phase_may_name_the_model_that_the_first_began_with(corpus, tmp_path):
    settings = tiny.settings("gpt", corpus, model=tiny.random_model("gpt", layers=1), schedule="constant", holdout=0)
    for steps in (1, 2, 3):
        settings = dataclasses.replace(settings, branch_from=settings.out, steps=steps, out=tmp_path / str(steps))
        assert gb.pretrain(settings).step == steps


@pytest.mark.parametrize("method", ["score", "embed", "generate"])
def test_a_text_past_the_trained_positions_is_pointed_out(method, trunk, capsys):
    length = {"score": 9, "embed": 10, "generate": 11}[method]  # a note is printed once
    use, more = getattr(dataclasses.replace(trunk.model, trained_length=length), method), [2] * (method == "generate")
    for text in ("ab", "abcdefghijklmn"):
        use([text], *more)
        assert (f"the {length} tokens that this model was trained on" in capsys.readouterr().err) == (text != "ab")


def test_fine_tuning_past_the_trained_positions_is_pointed_out(trunk, capsys):
    model = dataclasses.replace(trunk.model, trained_length=12)
    for text in ("ab", "abcdefghijklmn"):
        LabelledDataset(gb.Finetune(model=model, task=gb.Classify(), train=[(text, 0), ("a", 1)]), None)
        assert ("the 12 tokens that this model was trained on" in capsys.readouterr().err) == (text != "ab")


def test_a_table_says_if_its_arms_are_scored_at_other_lengths(sources, trunk, tmp_path):
    def trial(length, seed, out):
        model = dataclasses.replace(trunk.model, trained_length=length)
        return gb.evaluate(gb.Evaluate(model=model, task="perplexity", data=sources[1] / "0.txt"))

    table = gb.sweep(trial, {"length": [16, None]}, seeds=1, out=tmp_path)
    context = trunk.model.config.context  # for a model that does not record its trained length
    assert f"seq_len differs between the arms: 16 for 16; {context} for None" in " ".join(str(table).split())


def test_evaluation_keeps_to_the_positions_that_were_trained(sources, trunk, tmp_path):
    def scores(model, **options):
        data = sources[1] / "0.txt"
        return [
            gb.evaluate(gb.Evaluate(model=model, task=each, data=data, **options)).metrics
            for each in ("perplexity", "causal")
        ]

    assert scores(trunk.out) == scores(trunk.model, seq_len=16) != scores(trunk.model, seq_len=32)
    trunk.model.export(tmp_path / "exported")
    longer = gb.pretrain(gb.Pretrain(branch_from=trunk.out, seq_len=24, steps=11, out=tmp_path / "longer"))
    shorter = gb.pretrain(tiny.settings("gpt", sources[1], tmp_path / "shorter", model=longer.out, steps=1))
    models = [gb.load(tmp_path / "exported"), longer.model, gb.load(shorter.out)]
    assert [each.trained_length for each in models] == [16, 24, 24]

    class Own(gb.Dataset):  # its record does not say where the model came from
        batch_size, seq_len = 4, 16
        model = (data := tiny.dataset("gpt", sources[1], model=tiny.random_model("gpt"))).model
        batch = staticmethod(data.batch)

    own = gb.Trainer(gb.Training(model=Own.model, out=tmp_path / "own"), gb.Causal(), Own(), steps=1, model=Own.model)
    assert own.run().model.trained_length is None


def test_another_vocabulary_is_not_saved_over_a_models(trunk):
    trunk.model.tokenizer.save(folder := trunk.out / "model")
    with pytest.raises(gb.UsageError, match="holds a model"):
        trunk.model.add_tokens(["<new>"]).tokenizer.save(folder)
    assert gb.load(folder).tokenizer.fingerprint == trunk.model.tokenizer.fingerprint


def test_a_branch_does_not_train_past_the_end_of_an_inherited_decay(sources, tmp_path):
    first = gb.pretrain(usual(sources, tmp_path / "trunk", schedule="linear", decay_steps=12))
    with pytest.raises(gb.UsageError, match="0 from step 12 on"):
        gb.pretrain(gb.Pretrain(branch_from=first.out, steps=20, out=tmp_path / "branch"))


def test_a_branch_is_checked_by_its_first_steps_after_an_edit_to_gptbert(trunk, tmp_path, monkeypatch):
    changes = {"arch": tiny.arch("gpt", attention="bidirectional"), "objective": gb.Masked(sentence_task="none")}
    first = gb.pretrain(settings := gb.Pretrain(branch_from=trunk.out, branch_step=4, steps=7, out=tmp_path, **changes))
    monkeypatch.setattr("gptbert.runs.folder.library_source", lambda: "edited")
    with monkeypatch.context() as edited, pytest.raises(gb.UsageError, match="gptbert's has changed"):
        edited.setattr("gptbert.train.optim.Schedule.__call__", lambda self, done: 0.3)
        gb.pretrain(settings)
    assert gb.pretrain(settings).metrics == first.metrics
    assert "first steps" in json.loads((tmp_path / "checked.json").read_text())["compared"]


@pytest.mark.parametrize("flags", ["--model other --context 64", "--vocab-size 999"])
def test_a_branch_refuses_flags_that_it_would_ignore(flags, trunk, capsys):
    with pytest.raises(SystemExit):
        main(["inspect", "--branch-from", str(trunk.out), "--steps", "12", *flags.split()])
    assert "trunk's weights and vocabulary" in capsys.readouterr().err


def test_a_second_branch_reads_on_and_may_not_validate_on_earlier_records(tmp_path, capsys):
    first, held, later = ([{"text": f"{word} {number}"} for number in range(40)] for word in ("dog", "fox", "owl"))
    trunk = gb.pretrain(tiny.settings("gpt", first, tmp_path / "trunk", validation=held, steps=1))
    given = {"data": later, "validation": held}
    branch = gb.pretrain(gb.Pretrain(branch_from=trunk.out, steps=2, out=tmp_path / "branch", **given))
    assert "starts afresh" in capsys.readouterr().err
    gb.dataset(gb.Pretrain(branch_from=branch.out, steps=3, **given))
    assert "starts afresh" not in capsys.readouterr().err
    with pytest.raises(gb.UsageError, match="not held out"):
        gb.dataset(gb.Pretrain(branch_from=branch.out, steps=3, data=later, validation=first))
