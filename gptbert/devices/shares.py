"""Dividing this machine's chips and cores among processes that each work alone."""

import importlib.metadata
import os
import socket
from contextlib import ExitStack
from typing import Any, NamedTuple

import jax
import loky
import numpy as np

from gptbert.console import note
from gptbert.devices import hosts
from gptbert.devices.chips import on_tpu_vm
from gptbert.devices.connecting import all_devices, connect
from gptbert.errors import require


class Share(NamedTuple):
    platform: Any
    cores: list[int]
    environment: dict[str, str]  # to be set before the process starts

    def take(self) -> None:
        """Call it before anything starts JAX, which makes a thread for each core that it may use."""
        if hasattr(os, "sched_setaffinity"):
            os.sched_setaffinity(0, self.cores)
        connect(platform=self.platform, hosts=1)


def shares(count: int) -> list[Share]:
    require(hosts.count() == 1, "Several hosts run each cell together, so they take no workers; leave workers out.")
    platform, chips = _accelerators()
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else list(range(os.cpu_count() or 1))
    most, unit = (len(cores), "core") if platform == "cpu" else (chips, platform.upper())
    require(count <= most, f"workers is {count}, but this machine has {most} {unit}(s); give at most that many.")
    if platform == "tpu" and count < chips:
        note(f"A worker has one TPU chip, so {chips - count} stay idle; workers={chips} uses them all.")
    own_cores = [each.tolist() or cores for each in np.array_split(cores, count)]
    own_chips = {"tpu": _on_tpus, "gpu": _on_gpus}.get(platform, lambda *_: [{}] * count)(count, chips)
    return [
        Share(platform, own, visible | dict.fromkeys(["OMP_NUM_THREADS", "RAYON_NUM_THREADS"], str(len(own))))
        for own, visible in zip(own_cores, own_chips, strict=True)
    ]


def _accelerators() -> tuple[str, int]:
    """The platform and its chips. A process keeps the chips that it has seen, so another one looks."""
    from jax._src.xla_bridge import backends_are_initialized  # every public way to ask would start them

    if backends_are_initialized():
        require(
            jax.default_backend() == "cpu",
            f"This process has already taken the {jax.default_backend().upper()}s, so its workers would get none. "
            "Before the sweep, load and train nothing: do that in the trial. In a notebook, restart the kernel.",
        )
        return "cpu", 0
    asked = jax.config.jax_platforms or ""  # type: ignore[attr-defined]
    if asked.startswith("cpu") or not (on_tpu_vm() or importlib.metadata.entry_points(group="jax_plugins")):
        return "cpu", 0
    with loky.ProcessPoolExecutor(1, env={"JAX_PLATFORMS": asked, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}) as other:
        return other.submit(_seen).result()


def _seen() -> tuple[str, int]:
    connect(hosts=1)
    devices = all_devices()
    return devices[0].platform, len({tuple(getattr(each, "coords", [each.id])) for each in devices})


def _on_gpus(count: int, chips: int) -> list[dict[str, str]]:
    """Equal shares, so that it does not matter which worker gets a cell."""
    name = "ROCR_VISIBLE_DEVICES" if "ROCR_VISIBLE_DEVICES" in os.environ else "CUDA_VISIBLE_DEVICES"
    visible, size = (os.environ.get(name) or ",".join(map(str, range(chips)))).split(","), chips // count
    return [{name: ",".join(visible[number * size : (number + 1) * size])} for number in range(count)]


def _on_tpus(count: int, chips: int) -> list[dict[str, str]]:
    """Each is a slice of one chip. Which larger groups are neighbours depends on the type of TPU."""
    with ExitStack() as held:
        ports = [held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]
    alone = {"TPU_CHIPS_PER_PROCESS_BOUNDS": "1,1,1", "TPU_PROCESS_BOUNDS": "1,1,1", "CLOUD_TPU_TASK_ID": "0"}
    visible = (os.environ.get("TPU_VISIBLE_CHIPS") or ",".join(map(str, range(chips)))).split(",")
    return [
        alone
        | {"TPU_VISIBLE_CHIPS": chip, "TPU_PROCESS_PORT": str(port), "TPU_PROCESS_ADDRESSES": f"localhost:{port}"}
        | {"ALLOW_MULTIPLE_LIBTPU_LOAD": "1"}
        for chip, port in zip(visible, ports, strict=False)
    ]
