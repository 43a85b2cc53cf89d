"""Where a run computes, and with which kernels."""

import os
import re
import warnings

import torch

from nc_extension.config import Settings
from nc_extension.errors import InputError, warn


def choose_device(name: str | None) -> torch.device:
    """Return the named device, or by default the first usable GPU, else Apple's, else the CPU."""
    if name is None:
        if usable_gpus():
            return torch.device("cuda:0")
        return torch.device("mps" if torch.backends.mps.is_available() else "cpu")
    if name == "cpu":
        return torch.device("cpu")
    if name == "mps":
        if not torch.backends.mps.is_available():
            raise InputError("--device mps is not there: torch sees no Apple GPU; try --device cpu")
        return torch.device("mps")
    index = "0" if name == "cuda" else name.removeprefix("cuda:")  # Mammoth writes a bare index
    if not index.isdecimal():
        raise InputError(f"--device {name} is unknown; give cpu, cuda, cuda:N or mps")
    if int(index) >= (count := torch.cuda.device_count()):
        raise InputError(
            f"--device {name} is not there: torch sees {count} GPU(s); try --device cpu"
        )
    if trouble := _cuda_trouble() or _lacking_kernels(int(index)):
        raise InputError(f"--device {name} can't be used: {trouble}")
    return torch.device("cuda", int(index))


def usable_gpus() -> int:
    """Count the GPUs up to the first that torch can't run on. CUDA lists the fastest first."""
    count = torch.cuda.device_count()
    for index in range(count):
        if trouble := _cuda_trouble() or _lacking_kernels(index):
            warn(f"Running on {f'the first {index} GPU(s)' if index else 'the CPU'}: {trouble}.")
            return index
    return count


def _cuda_trouble() -> str | None:
    """Return why CUDA can't start, or None if it can.

    torch counts GPUs through the driver, even if the driver is too old for it to start CUDA.
    """
    with warnings.catch_warnings(action="ignore"):  # several lines that say the same
        if torch.cuda.is_available():
            return None
    return (
        f"torch {torch.__version__} sees a GPU but can't start CUDA {torch.version.cuda}, most "
        "often because the driver is older; update it, or install a torch and torchvision for "
        "the CUDA version that nvidia-smi shows (https://pytorch.org/get-started/locally)"
    )


def _lacking_kernels(index: int) -> str | None:
    """Return a message if torch has no kernels for this GPU, which is too old or too new for it."""
    try:
        with warnings.catch_warnings(action="ignore"):  # torch's own, which is many lines long
            major, minor = torch.cuda.get_device_capability(index)
    except (RuntimeError, AssertionError):  # CUDA won't start, and its first use will say why
        return None
    builds = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    for kind, built_major, built_minor in builds:
        is_no_newer = (int(built_major), int(built_minor)) <= (major, minor)
        # A binary serves its own generation. The driver compiles "compute" code for any later one.
        if is_no_newer and (kind == "compute" or int(built_major) == major):
            return None
    if not builds:  # builds for AMD GPUs have other names
        return None
    return (
        f"torch {torch.__version__} has no kernels for the {torch.cuda.get_device_name(index)}, "
        f"whose compute capability is {major}.{minor}; install a torch and torchvision that "
        "support it, which for an older GPU is a build for an older CUDA version "
        "(https://pytorch.org/get-started/locally)"
    )


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def asked_threads(settings: Settings) -> int | None:
    """Return --threads, or else the first number in $OMP_NUM_THREADS, or else None.

    That variable's first number is for the outermost level of parallelism.
    """
    return settings.threads or _number_in("OMP_NUM_THREADS")


def choose_threads(settings: Settings) -> int:
    """Choose the number of threads.

    Mammoth and the built-in loop both use this, since the count sets the order of float sums.
    """
    return asked_threads(settings) or _number_in("SLURM_CPUS_PER_TASK") or min(available_cores(), 8)


def _number_in(variable: str) -> int | None:
    text = os.environ.get(variable, "").split(",")[0].strip()
    return int(text) or None if text.isdecimal() else None


def has_bfloat16(device: torch.device) -> bool:
    """Tell whether the device has bfloat16 instructions. Without them, float32 is faster."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    can_tell = hasattr(torch.cpu, "_is_avx512_bf16_supported")  # an older torch can't
    return device.type == "cpu" and can_tell and torch.cpu._is_avx512_bf16_supported()


def fast_kernels(settings: Settings, device: torch.device) -> bool:
    """Tell whether to use the fast kernels. On a GPU they are untested, and so off by default."""
    return settings.fast_kernels == "on" or (settings.fast_kernels, device.type) == ("auto", "cpu")
