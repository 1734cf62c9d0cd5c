"""The names of the onnxruntime package, on Tenon. docs/onnxruntime.md is the manual."""

from tenon._alias import install_as
from tenon._native import ModelOutline as ModelMetadata
from tenon._native import NodeArg
from tenon.onnxruntime import capi
from tenon.onnxruntime._options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)
from tenon.onnxruntime._process import (
    disable_telemetry_events,
    enable_telemetry_events,
    get_all_providers,
    get_available_providers,
    get_build_info,
    get_device,
    get_version_string,
    preload_dlls,
    set_default_logger_severity,
    set_default_logger_verbosity,
    set_seed,
)
from tenon.onnxruntime._session import InferenceSession
from tenon.onnxruntime._values import IOBinding, OrtValue

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "capi",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_build_info",
    "get_device",
    "get_version_string",
    "install",
    "preload_dlls",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_seed",
]

__version__ = get_version_string()


def install() -> None:
    """From here on, `import onnxruntime` gives this package. Modules that have imported the other one keep it."""
    install_as(__name__, "onnxruntime")
