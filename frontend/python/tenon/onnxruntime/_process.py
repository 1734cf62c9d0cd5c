"""onnxruntime's functions about the whole process."""

import functools
import secrets

from tenon import _native

__all__ = [
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_build_info",
    "get_device",
    "get_version_string",
    "preload_dlls",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_seed",
]

_seed: int | None = None


def get_version_string() -> str:
    """The release of ONNX Runtime whose interface this is. Programs compare it with the least that they need."""
    return "1.24.0"


def get_build_info() -> str:
    return f"Tenon {_native.__version__}"


def get_all_providers() -> list[str]:
    return ["CUDAExecutionProvider", "CPUExecutionProvider"]


@functools.cache
def get_device() -> str:
    try:
        _native.Settings().with_keywords({"device": "cuda"}).check_device()
    except _native.Error:
        return "CPU"
    return "GPU"


def get_available_providers() -> list[str]:
    """Those whose device is present, the fastest first."""
    return get_all_providers() if get_device() == "GPU" else ["CPUExecutionProvider"]


def set_seed(seed: int) -> None:
    """Fixes the random numbers of the sessions that are made from now on."""
    global _seed
    _seed = seed


def session_seed() -> int:
    return secrets.randbits(31) if _seed is None else _seed


def set_default_logger_severity(severity: int) -> None:
    """Has no effect."""


def set_default_logger_verbosity(verbosity: int) -> None:
    """Has no effect."""


def disable_telemetry_events() -> None:
    """Tenon has no telemetry."""


def enable_telemetry_events() -> None:
    """Tenon has no telemetry."""


def preload_dlls(cuda: bool = True, cudnn: bool = True, msvc: bool = True, directory: str | None = None) -> None:
    """Has no effect: a device's libraries are loaded when it is opened."""
