"""Detect the CPUs and GPUs that this process may use."""

import ctypes
import functools
import logging
import os
import re
import warnings
from collections.abc import Sequence

from dask.system import CPU_COUNT

from models.errors import ModelError

log = logging.getLogger(__name__)

# For tests and benchmarks: the "module:Class" of a fake device for the GPU server.
STAND_IN_VARIABLE = "SLIDEMAPS_GPU_STAND_IN"
_PIP_COMMAND = (
    "pip install --force-reinstall torch torchvision --index-url https://download.pytorch.org/whl"
)
_REINSTALL = f"install a build for CUDA 13.2: {_PIP_COMMAND}/cu132"
_REINSTALL_LEGACY = f"install torch 2.14, the last with a build for CUDA 12.6: {_PIP_COMMAND}/cu126"
# Batch systems state an allocation here even where they do not enforce it.
_ALLOCATION_VARIABLES = (
    "SLURM_CPUS_PER_TASK",
    "SLURM_CPUS_ON_NODE",
    "NCPUS",
    "LSB_DJOB_NUMPROC",
    "NSLOTS",
)


def count_cpus() -> int:
    """Count the cores allowed by CPU affinity, cgroups and the batch job's allocation."""
    declared = (os.environ.get(name, "") for name in _ALLOCATION_VARIABLES)
    return max(1, min([CPU_COUNT, *(int(count) for count in declared if count.isdigit())]))


def list_usable_gpus() -> list[int]:
    """Return the indices of the GPUs that the installed torch supports."""
    return [index for index, problem in enumerate(_check_gpus()) if problem is None]


def count_gpus() -> int:
    return len(list_usable_gpus())


def resolve_device(device: str) -> str:
    """Resolve `auto`, `cpu`, `cuda` or `cuda:N` to a usable device, or raise `ModelError`."""
    if not (match := re.fullmatch(r"auto|cpu|cuda(?::(\d+))?", device)):
        raise ModelError(f"unknown device {device!r}; use auto, cpu, cuda or cuda:N")
    if device == "cpu":
        return device
    problems, usable = _check_gpus(), list_usable_gpus()
    if usable and not match[1]:
        return f"cuda:{usable[0]}" if usable[0] else "cuda"
    if device == "auto":
        if problems:
            _warn_once(f"Running on the CPU, since {problems[0]}.")
        return "cpu"
    if (index := int(match[1] or 0)) >= len(problems):
        raise ModelError(
            f"there is no {device} here: NVIDIA's Linux driver shows {len(problems)} GPUs; check "
            "nvidia-smi and CUDA_VISIBLE_DEVICES, or use --device cpu"
        )
    if problems[index]:
        raise ModelError(f"{problems[index]}; or use --device cpu")
    return device


@functools.cache
def _warn_once(message: str) -> None:
    log.warning("%s", message)


@functools.cache
def _check_gpus() -> Sequence[str | None]:
    """Return, per GPU, why it is unusable and the remedy, or None if it is usable."""
    if os.environ.get(STAND_IN_VARIABLE):
        return [None]
    if not (count := _count_driver_gpus()):  # avoids the slow import of torch
        return []
    import torch

    torch_version = f"torch {torch.__version__}"
    if torch.version.cuda is None:
        return count * [
            f"this machine has a GPU, but {torch_version} is built without CUDA; {_REINSTALL}"
        ]
    with warnings.catch_warnings(action="ignore"):  # torch would repeat the warning
        if not torch.cuda.is_available():
            return count * [
                f"{torch_version} cannot start CUDA {torch.version.cuda}, for which NVIDIA's "
                f"driver may be too old; update the driver, or {_REINSTALL_LEGACY}"
            ]
        gpus = [torch.cuda.get_device_properties(i) for i in range(torch.cuda.device_count())]
    return [
        _check_kernel_support(
            torch_version, torch.cuda.get_arch_list(), gpu.name, gpu.major, gpu.minor
        )
        for gpu in gpus
    ]


def _count_driver_gpus() -> int:
    try:
        driver, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    except OSError:
        return 0
    has_failed = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    return 0 if has_failed else count.value


def _check_kernel_support(
    torch_version: str, arch_list: list[str], gpu: str, major: int, minor: int
) -> str | None:
    """Return an error text, or None. sm_80 runs on capabilities 8.x, compute_80 on 8.0 and up."""
    capability = 10 * major + minor
    targets = [(kind, int(n)) for kind, n in re.findall(r"(sm|compute)_(\d+)", " ".join(arch_list))]
    older = [(kind, number) for kind, number in targets if number <= capability]
    if not targets or any(kind == "compute" or number // 10 == major for kind, number in older):
        return None
    remedy = _REINSTALL if older else _REINSTALL_LEGACY
    description = f"{gpu} (compute capability {major}.{minor})"
    return f"{torch_version} has no kernels for the {description}; {remedy}"
