"""How many hosts Slurm or a TPU slice has started. A single host joins nothing, so it never waits."""

import os
import re
import urllib.request
from typing import Any

from gptbert.console import note
from gptbert.devices.chips import on_tpu_vm

_SLURM = ("SLURM_JOB_ID", "SLURM_STEP_NODELIST", "SLURM_NTASKS", "SLURM_PROCID", "SLURM_LOCALID")
_TPU_PORT = 8482  # JAX's choice
_METADATA_SECONDS = 10


def find_cluster() -> tuple[int, dict[str, Any]]:
    """The number of hosts, and the arguments with which `jax.distributed.initialize` joins them."""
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
        note(f"This host works alone: the metadata server did not list the slice's hosts ({error}). See --coordinator.")
        return 1, {}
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
    """JAX gives a task the one GPU of its number on the node. A task that is alone with its GPUs takes them all."""
    visible = list(filter(None, os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")))
    alone = "SLURM_NTASKS" in os.environ and os.environ["SLURM_NTASKS"] == os.environ.get("SLURM_NNODES")
    return list(range(len(visible))) if visible and (alone or len(visible) == 1) else None
