"""Chooses the device, sets torch's flags, and records the versions."""

import os
import platform
import re
from functools import cache
from pathlib import Path
from typing import Any

import torch

from profiler.errors import InputError
from profiler.runs.records import Environment, Settings, cudnn_version
from profiler.torch_compat import (
    convolutions_allow_tf32,
    is_deterministic,
    matmuls_allow_tf32,
    set_tf32,
)
from profiler.version import __version__


def choose_device(name: str) -> torch.device:
    """Returns the device that --device names, or raises InputError if it is not available."""
    available = torch.cuda.is_available()
    if name == "cpu" or (name == "auto" and not available):
        return torch.device("cpu")
    if not available:
        cause = (
            "torch finds no GPU. Check the driver and CUDA_VISIBLE_DEVICES"
            if torch.version.cuda or torch.version.hip
            else f"torch {torch.__version__} is built without CUDA. Install a CUDA build"
        )
        raise InputError(f"{name} needs a GPU, but {cause}, or use --device cpu.")
    index, count = int(name.partition(":")[2] or 0), torch.cuda.device_count()
    if index >= count:
        raise InputError(f"There is no {name}. Choose from cuda:0 to cuda:{count - 1}.")
    return torch.device("cuda", index)


def synchronise(device: torch.device) -> None:
    """Waits until the device has finished its queued work."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def apply_settings(settings: Settings) -> None:
    """Sets the backend flags and the thread count that the user asked for."""
    if settings.cudnn_benchmark is not None:
        torch.backends.cudnn.benchmark = settings.cudnn_benchmark
    if settings.deterministic is not None:
        torch.backends.cudnn.deterministic = settings.deterministic
    if settings.tf32 is not None:
        set_tf32(settings.tf32)
    if settings.threads is not None:
        torch.set_num_threads(settings.threads)


def current_flags() -> dict[str, Any]:
    """Returns torch's current flags, under the names that `Environment` gives them."""
    cudnn = torch.backends.cudnn
    return {
        "threads": torch.get_num_threads(),
        "cudnn_benchmark": cudnn.benchmark,
        "deterministic": is_deterministic(),
        "tf32": convolutions_allow_tf32(),
        "tf32_matmul": matmuls_allow_tf32(),
    }


def why_no_tf32(device: torch.device) -> str | None:
    """Returns why this GPU's convolutions cannot use TF32, whatever torch's flag says."""
    if device.type != "cuda":
        return None
    if torch.version.hip:
        return "torch's flag does not reach MIOpen"
    if torch.cuda.get_device_capability(device) < (8, 0):
        return "this card does not have it"
    return "NVIDIA_TF32_OVERRIDE is 0" if os.environ.get("NVIDIA_TF32_OVERRIDE") == "0" else None


def describe_environment(device: torch.device, driver: str | None, cold: bool) -> Environment:
    """Records the device, the flags and the versions that figures are measured with."""
    on_gpu = device.type == "cuda"
    flags = current_flags()
    if why_no_tf32(device):
        flags["tf32"] = False
        if not torch.version.hip:  # ROCm's matrix products do follow their own flag.
            flags["tf32_matmul"] = False
    return Environment(
        device=str(device),
        device_name=device_name(device),
        torch=str(torch.__version__),
        cuda=torch.version.cuda if on_gpu else None,
        cudnn=_cudnn_version() if on_gpu else None,
        driver=driver,
        python=platform.python_version(),
        platform=f"{platform.system()} {platform.machine()}",
        fuseprof=__version__,
        cold=cold,
        **flags,
    )


@cache
def device_name(device: torch.device) -> str | None:
    """Returns the model name of the GPU or the CPU."""
    return torch.cuda.get_device_name(device) if device.type == "cuda" else _processor_name()


def device_uuid(device: torch.device) -> str | None:
    """Returns a GPU's UUID as nvidia-smi prints it, or None for a CPU."""
    return f"GPU-{torch.cuda.get_device_properties(device).uuid}" if device.type == "cuda" else None


def _cudnn_version() -> str | None:
    number = torch.backends.cudnn.version() if torch.version.cuda else None
    return cudnn_version(number) if number else None


def _processor_name() -> str | None:
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
    return found[1] if found else platform.processor() or None
