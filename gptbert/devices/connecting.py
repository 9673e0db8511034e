"""Finding the other hosts and the accelerator."""

import dataclasses
import functools
import importlib.metadata
import math
import os
import re
import threading
import urllib.request
from concurrent.futures import Future
from typing import Any, Literal

import jax

from gptbert.console import note
from gptbert.devices import hosts as joined
from gptbert.devices.chips import on_tpu_vm
from gptbert.errors import UsageError, require
from gptbert.settings import check_fields, setting

Platform = Literal["cpu", "gpu", "tpu"]

_BACKENDS = {"cpu": "cpu", "gpu": "cuda,cpu", "tpu": "tpu,cpu"}
_REMEDY = "Check that the machine has it, that no other process holds it, and that the tpu or cuda extra is installed."
_SLURM = ("SLURM_JOB_ID", "SLURM_STEP_NODELIST", "SLURM_NTASKS", "SLURM_PROCID", "SLURM_LOCALID")
_TPU_PORT = 8482  # JAX's choice
_METADATA_SECONDS = 10
_settled = False  # whether the number of hosts is


@dataclasses.dataclass(frozen=True, kw_only=True)
class Connection:
    platform: Platform | None = setting(None, "Stop unless the devices are of this kind.")
    coordinator: str | None = setting(None, "HOST:PORT of host 0; on TPU VMs and Slurm it is found by itself.")
    hosts: int | None = setting(None, "The number of processes that run this command; 1 looks for no others.", low=1)
    host_index: int | None = setting(None, "The index (rank) of this process, from 0.", low=0)
    join_seconds: int = setting(300, "How long to wait for the other hosts.", low=1)

    def __post_init__(self) -> None:
        check_fields(self)
        given = [self.coordinator is not None, (self.hosts or 1) > 1, self.host_index is not None]
        require(all(given) or not any(given), "Give coordinator, hosts (2 or more) and host_index together, or none.")
        require(
            self.coordinator is None or re.fullmatch(r"\S+:\d{1,5}", self.coordinator),
            f"coordinator is {self.coordinator!r}; give HOST:PORT, such as 10.0.0.2:8476.",
        )
        require(
            (self.host_index or 0) < (self.hosts or 1),
            f"host_index is {self.host_index}; with {self.hosts} hosts it runs from 0 to {(self.hosts or 1) - 1}.",
        )


def connect(
    *,
    platform: Platform | None = None,
    coordinator: str | None = None,
    hosts: int | None = None,
    host_index: int | None = None,
    join_seconds: int = 300,
) -> None:
    """Connects to the other hosts, and stops unless the devices match `platform`. Call it before anything uses JAX.

    `load`, `pretrain`, `finetune` and `evaluate` call it without arguments, which is enough on TPU VMs and Slurm.
    """
    global _settled
    Connection(
        platform=platform, coordinator=coordinator, hosts=hosts, host_index=host_index, join_seconds=join_seconds
    )
    if jax.distributed.is_initialized():
        require(hosts in (None, joined.count()), f"This process has already joined {joined.count()} host(s).")
    elif coordinator:
        # On loopback, listen there alone.
        listen = coordinator if coordinator.startswith(("127.", "localhost:")) else None
        addresses = {"coordinator_address": coordinator, "coordinator_bind_address": listen}
        place = {"num_processes": hosts, "process_id": host_index, "cluster_detection_method": "deactivate"}
        _join(hosts, join_seconds, place | addresses)
    elif not (_settled or hosts == 1):
        count, arguments = find_cluster()
        if count > 1:
            _join(count, join_seconds, arguments)
    _settled = True
    # A lone CPU then computes on the calling thread, whose memory alone `reusing_memory` can keep.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    if platform:
        jax.config.update("jax_platforms", _BACKENDS[platform])  # no effect once JAX has started
        found = all_devices()[0].platform
        require(found == platform, f"A {platform} was asked for, but JAX sees only a {found}. {_REMEDY}")


def all_devices() -> list[Any]:
    connect()
    try:
        devices = jax.devices()
    except (RuntimeError, AssertionError) as error:  # the second, if no back end was found at all
        asked = jax.config.jax_platforms  # type: ignore[attr-defined]
        cause = str(error).partition(" (set JAX_PLATFORMS")[0][:300]
        raise UsageError(f"JAX cannot start on {asked} ({cause or 'no such device'}). {_REMEDY}") from error
    # A TPU's runtime finds its slice by itself. Each host would then take itself for the first, and write the run.
    spanned = len({device.process_index for device in devices})
    require(
        spanned <= joined.count(),
        f"These devices belong to {spanned} hosts, which have not joined each other. "
        "Leave out --hosts 1 and unset TPU_SKIP_MDS_QUERY, or give --coordinator, --hosts and --host-index.",
    )
    if devices[0].platform == "cpu" and not jax.config.jax_platforms:  # type: ignore[attr-defined]
        _warn_of_failed_backends()
    return devices


def failed_backends() -> dict[str, str]:
    """Accelerator back ends that are installed and did not start, each with JAX's reason."""
    plugins = " ".join(entry.name for entry in importlib.metadata.entry_points(group="jax_plugins"))
    failed = {}
    for name in [*re.findall("cuda|rocm", plugins), *["tpu"] * on_tpu_vm()]:
        try:
            jax.devices(name)
        except RuntimeError as error:
            failed[name] = str(error)[:300]
    return failed


@functools.cache  # once is enough
def _warn_of_failed_backends() -> None:
    for name, reason in failed_backends().items():
        driver = " The cuda extra needs NVIDIA driver 580 or later; for an older one, install gptbert[cuda12] instead."
        note(
            f"WARNING: RUNNING ON THE CPU. JAX's {name} back end is installed but did not start ({reason})."
            f"{driver * (name == 'cuda')} If the CPU is what you want, pass --platform cpu or set JAX_PLATFORMS=cpu."
        )


def find_cluster() -> tuple[int, dict[str, Any]]:
    """The number of hosts, and how `jax.distributed.initialize` joins them. One host joins nothing."""
    if os.environ.get("SLURM_STEP_NUM_TASKS") == "1":
        return 1, {}
    if all(name in os.environ for name in _SLURM) and (count := int(os.environ["SLURM_NTASKS"])) > 1:
        return count, {"cluster_detection_method": "slurm", "local_device_ids": _slurm_gpus()}
    if not on_tpu_vm():
        return 1, {}
    if workers := os.environ.get("TPU_PROCESS_ADDRESSES") or os.environ.get("TPU_WORKER_HOSTNAMES"):
        return _listed_workers(workers.split(","))
    if "TPU_SKIP_MDS_QUERY" in os.environ:
        return 1, {}
    try:
        count, settings = len(_metadata("worker-network-endpoints").split(",")), _metadata("tpu-env")
    except OSError as error:
        raise UsageError(
            f"The metadata server did not list this TPU's hosts ({error}). If it has only this host, pass --hosts 1 "
            "(in Python, gptbert.connect(hosts=1)). Otherwise try again, or give --coordinator, --hosts and "
            "--host-index."
        ) from None
    listed = re.search(r"MEGASCALE_NUM_SLICES: *'?(\d+)", settings)
    slices = int(os.environ.get("MEGASCALE_NUM_SLICES") or (listed[1] if listed else 1))
    return count * slices, {"cluster_detection_method": "gcetpu"}


def _listed_workers(workers: list[str]) -> tuple[int, dict[str, Any]]:
    """As on GKE and Kaggle. JAX would ask the metadata server for what is unset, and there it may never answer."""
    slices, own_slice, worker = (
        int(os.environ.get(name) or default)
        for name, default in {"MEGASCALE_NUM_SLICES": 1, "MEGASCALE_SLICE_ID": 0, "TPU_WORKER_ID": 0}.items()
    )
    first = (os.environ.get("MEGASCALE_COORDINATOR_ADDRESS") or workers[0]).partition(":")[0]
    return len(workers) * slices, {
        "cluster_detection_method": "deactivate",
        "coordinator_address": f"{first}:{os.environ.get('JAX_COORDINATOR_PORT', _TPU_PORT)}",
        "num_processes": len(workers) * slices,
        "process_id": own_slice * len(workers) + worker,
    }


def _metadata(key: str) -> str:
    server = os.environ.get("GCE_METADATA_IP", "metadata.google.internal")
    request = urllib.request.Request(
        f"http://{server}/computeMetadata/v1/instance/attributes/{key}", headers={"Metadata-Flavor": "Google"}
    )
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))  # a proxy would answer for another machine
    with direct.open(request, timeout=_METADATA_SECONDS) as response:
        return response.read().decode()


def _slurm_gpus() -> list[int] | None:
    """This task's share of the GPUs that it sees. Left to itself, JAX would take one and leave the others idle."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES") or os.environ.get("ROCR_VISIBLE_DEVICES")
    if not listed or os.environ.get("JAX_LOCAL_DEVICE_IDS"):
        return None
    visible = len(listed.split(","))
    if "SLURM_GTIDS" in os.environ:  # the tasks on this node
        tasks = len(os.environ["SLURM_GTIDS"].split(","))
    else:
        tasks = math.ceil(int(os.environ["SLURM_NTASKS"]) / int(os.environ.get("SLURM_NNODES", 1)))
    per_task = os.environ.get("SLURM_GPUS_PER_TASK", "").rpartition(":")[2]  # it may begin with a type, as in a100:2
    on_node = int(os.environ.get("SLURM_GPUS_ON_NODE", 0))
    if visible == 1 or per_task == str(visible) or on_node >= visible * tasks:  # the other tasks see other GPUs
        return list(range(visible))
    require(
        visible % tasks == 0,
        f"{tasks} Slurm tasks on this node cannot share its {visible} GPUs equally; "
        "start one task for each node or for each GPU, or give --gpus-per-task.",
    )
    share, place = visible // tasks, int(os.environ["SLURM_LOCALID"])
    return list(range(place * share, (place + 1) * share))


def _join(count: int | None, seconds: int, arguments: dict[str, Any]) -> None:
    jax.config.update("jax_enable_preemption_service", False)  # it would take SIGTERM from us
    note(f"Waiting up to {seconds} s for all {count} hosts.")
    outcome: Future[None] = Future()

    def join() -> None:
        try:
            # JAX aborts the process when its own limit passes, so ours comes first.
            jax.distributed.initialize(initialization_timeout=seconds + 60, **arguments)
            outcome.set_result(None)
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=join, daemon=True).start()
    try:
        outcome.result(seconds)
    except Exception as error:
        if "must be called before" in str(error):
            raise UsageError(
                f"JAX was used before the {count} hosts had joined; call gptbert.connect() first."
            ) from None
        joined.leave_at_exit(2)
        where = arguments.get("coordinator_address", "the first host")
        fault = f"did not all reach {where} in {seconds} s" if isinstance(error, TimeoutError) else f"failed: {error}"
        raise UsageError(
            f"The {count} hosts {fault}. Start the same command on every one (with gcloud, --worker=all), "
            "or pass --hosts 1 to work alone."
        ) from None
