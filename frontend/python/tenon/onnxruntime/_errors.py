"""onnxruntime's exceptions. Each is a tenon.Error too."""

from tenon._native import Error

__all__ = [
    "EPFail",
    "EngineError",
    "Fail",
    "InvalidArgument",
    "InvalidGraph",
    "InvalidProtobuf",
    "ModelLoaded",
    "NoModel",
    "NoSuchFile",
    "NotImplemented",
    "RuntimeException",
]


class Fail(Error):
    """A model that cannot be compiled, or a run that fails."""


class InvalidArgument(Error):
    """A name, type or shape that the model does not have."""


class NoSuchFile(Error):
    """There is no model at the path."""


class InvalidProtobuf(Error):
    """The model cannot be read."""


class NotImplemented(Error):
    """Something that only ONNX Runtime does."""


# Programs catch these too, but nothing here raises them.
class InvalidGraph(Error): ...


class RuntimeException(Error): ...


class EngineError(Error): ...


class EPFail(Error): ...


class NoModel(Error): ...


class ModelLoaded(Error): ...
