"""`check` passes on this machine's devices and hosts, and notices a broken mask, kernel or restore."""

import contextlib
import functools
import json
import re
from unittest import mock

import jax
import jax.numpy as jnp
import pytest
from processes import Hosts

import gptbert as gb
from gptbert.cli.main import main
from gptbert.devices import hosts
from gptbert.nn import attention
from gptbert.selftest import checks, references
from gptbert.store.checkpoints import read_tree
from gptbert.train import step


def only(stages):
    return mock.patch.object(checks, "_STAGES", stages)


@contextlib.contextmanager
def broken(owner, name, replacement):
    """Compiled programs know nothing of the change, so none is kept from before it or for after it."""
    with mock.patch.object(step, "_shared_programs", step.Programs), mock.patch.object(owner, name, replacement):
        jax.clear_caches()
        yield
    jax.clear_caches()


def states(found):
    return {each["name"]: each["passed"] for each in found["checks"] if each["family"]}


@pytest.mark.slow  # `make test-newest` runs it
def test_it_passes_on_one_device_and_leaves_nothing_in_the_folder(tmp_path, capsys):
    main(["check", "--json", "--out", str(tmp_path)])
    found = json.loads(capsys.readouterr().out)
    assert found["passed"] and len(states(found)) == 16 and not list(tmp_path.iterdir())
    assert (
        found["environment"]["precision"] == "bfloat16" and found["environment"]["versions"]["jax"] == jax.__version__
    )
    # bfloat16 did take part, and no limit is so wide that it could hide a fault.
    assert all(each["errors"]["loss"] > 0 for each in found["checks"] if each["stage"] == "pretrain")
    assert all(
        each["errors"]["output"] > each["tolerances"]["output"] / 10
        for each in found["checks"]
        if each["stage"] == "attention"
    )


@pytest.mark.slow
def test_it_notices_a_mask_that_the_reference_model_shares(capsys):
    def one_too_far(self):
        return None, 1 if self.direction == "causal" else None

    stages = only({"gpt": ("attention",), "bert": ("attention",)})
    with stages, broken(attention.Visibility, "reach", one_too_far), pytest.raises(SystemExit) as ended:
        main(["check"])
    shown = capsys.readouterr().out
    assert ended.value.code == 1 and "FAILED  gpt attention" in shown and "ok      bert attention" in shown
    assert "Workaround: --precision float32" in shown and "1 of 3 checks FAILED" in shown


@pytest.mark.slow
def test_it_notices_a_kernel_that_sees_padding_and_the_future():
    def careless(q, k, v, visible, interpret):
        return jax.nn.dot_product_attention(q, k, v)

    with only({"gpt": ("pretrain",), "bert": ("attention",)}), broken(attention, "_splash", careless):
        found = gb.check(kernel="splash")
    assert states(found.summary()) == {"gpt pretrain": False, "bert attention": False}
    assert all(each["workaround"].startswith("--kernel plain") and not each["message"] for each in found.checks[1:])


@pytest.mark.slow
def test_it_notices_a_restore_that_loses_the_moments_and_a_folder_that_cannot_be_written(tmp_path):
    def forgetful(folder, step, name, shardings, read=read_tree):
        tree = read(folder, step, name, shardings)
        return jax.tree.map(jnp.zeros_like, tree) if name == "optimizer" else tree

    (tmp_path / "file").touch()
    with only({"gpt": ("resume", "score")}), mock.patch("gptbert.train.states.read_tree", forgetful):
        found = gb.check(tmp_path / "file/folder")
    _, folder, resume, score = found.checks
    assert not (found.passed or folder["passed"] or resume["passed"]) and score["passed"]
    assert resume["errors"]["restored state"] > 0 and "--out" in folder["workaround"]


def checked_with_a_fault_between_tiles():
    """Its gradient does not cross from one tile to the next. Returns the result, and how the step was configured."""
    attend, configs = functools.partial(jax.nn.dot_product_attention, is_causal=True), []

    def faulty(q, k, v, visible, interpret):
        cut = [jnp.concatenate([jax.lax.stop_gradient(x[:, :512]), x[:, 512:]], axis=1) for x in (k, v)]
        return jnp.concatenate([attend(q, k, v)[:, :512], attend(q, *cut)[:, 512:]], axis=1)

    def programs_for(config):
        execution = config.network.execution
        configs.append((config.mesh.shape["fsdp"], config.microbatches, execution.scan, execution.remat))
        configs[-1] += (execution.logits_bytes < 4 * 1024 * config.network.config.vocab_size,)
        return step.Programs(config)

    with mock.patch.object(attention, "_splash", faulty), mock.patch.object(references, "programs_for", programs_for):
        return checked({"gpt": ("pretrain like a large run",)}, kernel="splash")["checks"][1], configs


@pytest.mark.slow
def test_the_large_stage_has_what_a_large_run_has_and_notices_a_fault_that_no_loss_shows():
    with contextlib.closing(Hosts(1, 2)) as machine:
        [(found, configs)] = machine.run(checked_with_a_fault_between_tiles)
    assert configs == [(2, 2, True, True, True), (1, 1, False, False, False)]
    assert [name for name, error in found["errors"].items() if error > found["tolerances"][name]] == ["matrix gradient"]
    assert not found["passed"] and re.match("--kernel plain.*--mesh data=2.*--no-scan", found["workaround"])


def checked(stages=None, apart=None, **options):
    """With `apart`, the hosts share no disk."""
    with (
        only(stages or checks._STAGES),
        mock.patch.object(hosts, "share", (lambda folder: False) if apart else hosts.share),
    ):
        return gb.check(**options).summary()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "options"),
    [
        ((1, 8), {}),
        ((1, 8), {"mesh": "data=2,fsdp=2,tensor=2", "kernel": "splash"}),
        ((2, 2), {}),
        ((1, 1), {"precision": "float32", "speed": True}),
    ],
)
def test_it_passes_on_several_devices_and_hosts(size, options):
    with contextlib.closing(Hosts(*size, seconds=1500)) as machines:
        for found in machines.run(checked, **options):
            assert found["passed"] and not any(each["skipped"] for each in found["checks"]), found
            speeds = [each["speed"] for each in found["checks"] if each["speed"]]
            assert len(speeds) == 2 * ("speed" in options) and all(0.05 < each["utilisation"] < 2 for each in speeds)


@pytest.mark.slow
def test_hosts_that_share_no_folder_train_in_memory_and_skip_resuming():
    with contextlib.closing(Hosts(2, 1)) as pair:
        first, second = pair.run(checked, {"gpt": ("pretrain", "resume")}, apart=True)
    assert first["checks"] == second["checks"] and first["passed"] and first["environment"]["hosts"] == 2
    assert [each["skipped"] for each in first["checks"]] == [False, False, True] and "--out" in first["checks"][2][
        "message"
    ]
