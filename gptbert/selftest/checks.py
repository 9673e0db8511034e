"""Running every stage, and saying what passed."""

import dataclasses
import shutil
import tempfile
import time
import traceback
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import jax

from gptbert.console import note, quiet
from gptbert.devices import hosts
from gptbert.devices.chips import is_old_gpu
from gptbert.devices.connecting import all_devices, failed_backends
from gptbert.devices.mesh import MeshShape
from gptbert.devices.process import prepare_compiling
from gptbert.nn.config import Execution, Kernel, Precision
from gptbert.runs.folder import versions
from gptbert.selftest.stages import TOLERANCES, Skipped, Stages
from gptbert.store.files import PathLike, as_folder, is_remote, write_whole

_COMMON = ("attention", "pretrain", "pretrain with attention dropout", "resume", "finetune")
_LARGE = "pretrain like a large run"  # for GPT alone, since BERT's runs have the same layers and shorter sequences
_MODERN = "pretrain with a modern block"
_STAGES = {"gpt": (*_COMMON, _LARGE, "generate", "score"), "bert": (*_COMMON, _MODERN, "fill-mask", "score")}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Check:
    """The result of `check`: whether every check passed, each one's details, and the versions and devices."""

    passed: bool
    # Each has name, stage, family, passed, skipped, seconds, errors, tolerances, speed, message and workaround.
    checks: list[dict[str, Any]]
    environment: dict[str, Any]  # devices, hosts, the fast path and versions

    def summary(self) -> dict[str, Any]:
        return dict(vars(self))

    def __str__(self) -> str:
        failed, skipped = (
            sum(each[key] == value for each in self.checks) for key, value in (("passed", False), ("skipped", True))
        )
        verdict = (
            f"{failed} of {len(self.checks)} checks FAILED" if failed else f"{len(self.checks) - skipped} checks passed"
        )
        lines = [*_environment_lines(self.environment), "", *map(_line, self.checks), ""]
        return "\n".join([*lines, verdict + f", and {skipped} were skipped" * bool(skipped) + "."])


def check(
    out: PathLike | None = None,
    *,
    precision: Precision | None = None,
    kernel: Kernel | None = None,
    mesh: MeshShape | None = None,
    speed: bool | None = None,
) -> Check:
    """Runs the main job on the fast path of these devices, and compares it with float32. Call it on every host.

    `out` is a folder or bucket to test; nothing is left in it. `speed`, the default on accelerators, also times
    GPT-2 124M and BERT-base.
    """
    devices = all_devices()
    prepare_compiling(on_all_hosts=True)
    options = {
        "precision": precision or ("float32" if is_old_gpu(devices[0]) else "bfloat16"),
        "kernel": kernel,
        "mesh": mesh,
    }
    execution = Stages("gpt", options, None).execution  # refuses wrong options before any work
    assert execution.mesh is not None
    environment = {
        "devices": f"{len(devices)} x {devices[0].device_kind}",
        "hosts": hosts.count(),
        "mesh": dict(execution.mesh.shape),
        "precision": str(execution.dtype),
        "kernel": execution.kernel,
        "runtime": " ".join(devices[0].client.platform_version.split()),
        "versions": versions(),
    }
    note("\n".join(_environment_lines(environment)))
    checks = [_run("devices", None, _require_backends, execution)]
    if out is not None:
        checks.append(_run("folder", None, lambda: _try_folder(out), execution))
    with _scratch(out if out is not None and checks[-1]["passed"] else None) as folder:
        families = {family: Stages(family, options, folder) for family in _STAGES}
        timed = [(family, "speed") for family in _STAGES if (devices[0].platform != "cpu" if speed is None else speed)]
        for family, stage in [*((family, stage) for family, stages in _STAGES.items() for stage in stages), *timed]:
            checks.append(
                _run(stage, family, getattr(families[family], stage.replace(" ", "_").replace("-", "_")), execution)
            )
    return Check(passed=all(each["passed"] for each in checks), checks=checks, environment=environment)


def _run(stage: str, family: str | None, work: Callable[[], dict[str, float]], execution: Execution) -> dict[str, Any]:
    began, found, message, skipped = time.perf_counter(), {}, None, False
    try:
        with hosts.together(), quiet():
            try:
                found = {name: float(value) for name, value in work().items()}
            except Skipped as reason:
                message, skipped = str(reason), True
    except Exception as error:
        if hosts.is_stranded(error):
            raise
        place = traceback.extract_tb(error.__traceback__)[-1]
        message = f"{type(error).__name__}: {str(error)[:1000]} (in {Path(place.filename).name}, line {place.lineno})"
    share = 1 / 20 if execution.dtype == "float32" else 1
    errors = {name: value for name, value in found.items() if name in TOLERANCES}
    tolerances = {name: share * TOLERANCES[name] for name in errors}
    passed = (skipped or not message) and all(errors[name] <= tolerances[name] for name in errors)
    entry: dict[str, Any] = {
        "name": f"{family} {stage}" if family else stage,
        "stage": stage,
        "family": family,
        "passed": passed,
    }
    entry |= {"skipped": skipped, "seconds": time.perf_counter() - began, "errors": errors, "tolerances": tolerances}
    entry |= {"speed": found if stage == "speed" and found else None, "message": message}
    entry |= {"workaround": None if passed else _workaround(stage, execution)}
    entries = hosts.exchange(entry)  # one host's chips may be at fault
    note(_line(entry := next((each for each in entries if not each["passed"]), entries[0])))
    return entry


def _workaround(stage: str, execution: Execution) -> str:
    if stage == "devices":
        return "--platform cpu, to work on the CPU; for an NVIDIA driver before 580, install gptbert[cuda12]"
    if stage in ("folder", "resume"):
        return "--out with another folder or bucket, one that every host can read and write"
    assert execution.mesh is not None
    uses_kernel = stage in ("attention", "pretrain", "finetune", _LARGE, _MODERN, "speed")
    is_sharded = execution.mesh.shape["data"] < execution.mesh.size or (stage == _LARGE and execution.mesh.size > 1)
    flags = {
        "--kernel plain": execution.is_fused and uses_kernel,
        "--precision float32": execution.dtype != "float32",
        f"--mesh data={execution.mesh.size}": is_sharded,
        "train with --no-scan, --no-remat, --microbatches 1 or a larger --logits-mib": stage == _LARGE,
        "--platform cpu": execution.mesh.devices.flat[0].platform != "cpu",
    }
    return ", or else ".join(filter(flags.get, flags)) or "none is known, as this is already the simplest path"


def _require_backends() -> dict[str, float]:
    if jax.default_backend() == "cpu" and not jax.config.jax_platforms and (failed := failed_backends()):  # type: ignore[attr-defined]
        raise RuntimeError("; ".join(f"JAX's {name} back end did not start: {why}" for name, why in failed.items()))
    return {}


def _try_folder(out: PathLike) -> dict[str, float]:
    with _scratch(out) as folder:
        if folder is None:
            raise OSError(f"The hosts do not share {out}.")
        for content in (b"first", b"second"):  # a stale listing or copy would give the first again
            hosts.by_leader(write_whole, folder / "file", content)
            if (folder / "file").read_bytes() != content or "file" not in [each.name for each in folder.iterdir()]:
                raise OSError(f"{out} does not give back what was written.")
            hosts.exchange()
    return {}


@contextmanager
def _scratch(parent: PathLike | None) -> Iterator[Path | None]:
    """A new folder that is removed afterwards; None if the hosts do not share it."""
    name = hosts.exchange(f"gptbert-check-{uuid.uuid4().hex[:8]}")[0]
    folder = as_folder(hosts.exchange(tempfile.gettempdir())[0] if parent is None else parent) / name
    try:
        yield folder if hosts.share(folder) else None
        hosts.exchange()
    finally:
        if hosts.is_leader():
            with suppress(OSError):
                folder.rmtree() if is_remote(folder) else shutil.rmtree(folder)  # type: ignore[attr-defined]


def _environment_lines(environment: dict[str, Any]) -> list[str]:
    mesh = ",".join(f"{axis}={size}" for axis, size in environment["mesh"].items())
    return [
        f"Devices    {environment['devices']} on {environment['hosts']} host(s), as {mesh}; {environment['runtime']}",
        f"Fast path  {environment['precision']}, {environment['kernel']} attention",
        "Versions   " + ", ".join(f"{name} {version}" for name, version in environment["versions"].items()),
    ]


def _line(entry: dict[str, Any]) -> str:
    details = [f"{name} {error:.2g} (limit {entry['tolerances'][name]:.2g})" for name, error in entry["errors"].items()]
    if speed := entry["speed"]:
        model = {"gpt": "GPT-2 124M", "bert": "BERT-base"}[entry["family"]]
        details.append(f"{model}: {speed['tokens_per_second']:,.0f} tokens/s, utilisation {speed['utilisation']:.0%}")
    state = "skipped" if entry["skipped"] else "ok" if entry["passed"] else "FAILED"
    details += filter(None, [entry["message"]])
    line = f"{state:<8}{entry['name']:<38}{entry['seconds']:4.0f} s  {', '.join(details)}"
    return line.rstrip() + (f"\n        Workaround: {entry['workaround']}." if entry["workaround"] else "")
