"""A worker's share of its host: threads and a GPU."""

import os
import shutil
import subprocess
import sys

_THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "NUMBA_NUM_THREADS",
    "TORCHINDUCTOR_COMPILE_THREADS",
)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def limit_threads(workers_on_host: int) -> None:
    """One thread, whatever the worker count, so that sums keep their order and verdicts stay the same.

    OMP_NUM_THREADS asks for more, and is granted up to this worker's share of the cores.
    """
    asked = os.environ.get("OMP_NUM_THREADS", "")
    threads = max(1, min(int(asked) if asked.isdecimal() else 1, usable_cores() // workers_on_host))
    os.environ.update(dict.fromkeys(_THREAD_VARIABLES, str(threads)))
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(threads)


def take_one_gpu(rank_on_host: int) -> None:
    """Hide all GPUs but one, which is then `cuda`. It must come before CUDA starts."""
    gpus = _visible_gpus()
    if len(gpus) > 1:
        os.environ["CUDA_VISIBLE_DEVICES"] = gpus[rank_on_host % len(gpus)]


def _visible_gpus() -> list[str]:
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        return os.environ["CUDA_VISIBLE_DEVICES"].replace(",", " ").split()
    if shutil.which("nvidia-smi") is None:
        return []
    listing = subprocess.run(["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"], capture_output=True)
    return listing.stdout.decode().split() if listing.returncode == 0 else []
