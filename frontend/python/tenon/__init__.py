"""Runs and trains ONNX models."""

import importlib
from types import ModuleType

from tenon import _native
from tenon._builder import Builder
from tenon._native import Error, NodeArg, StatefulSession, Tokenizer, TokenSequence, __version__
from tenon._ops import Op, op
from tenon._packs import find_pack_folders
from tenon._sessions import InferenceSession, TrainingSession, grad
from tenon._text import Generator
from tenon._values import Value, emit

__all__ = [
    "Builder",
    "Error",
    "Generator",
    "InferenceSession",
    "NodeArg",
    "Op",
    "StatefulSession",
    "TokenSequence",
    "Tokenizer",
    "TrainingSession",
    "Value",
    "__version__",
    "emit",
    "grad",
    "op",
    "prefix",
]

prefix = _native.installation_prefix()
"""The installation's folder, for CMAKE_PREFIX_PATH."""

_pack_folders = find_pack_folders()
_native.set_packaged_packs(_pack_folders)


def __getattr__(name: str) -> ModuleType:
    """Loads the modules that follow other projects' interfaces on first use. `backend` needs the onnx package."""
    if name in ("backend", "onnxruntime", "popart"):
        return importlib.import_module(f"tenon.{name}")
    raise AttributeError(f"module 'tenon' has no attribute {name!r}")
