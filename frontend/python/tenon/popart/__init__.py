"""The names of the popart package, on Tenon. docs/popart.md is the manual."""

import logging

from tenon._alias import install_as
from tenon._native import Error
from tenon.popart._builder import DEFAULT_ONNX_OPSET as defaultAiOnnxOpset  # noqa: F401
from tenon.popart._builder import Builder as Builder
from tenon.popart._devices import *  # noqa: F403
from tenon.popart._enums import *  # noqa: F403
from tenon.popart._inference import InferenceSession as InferenceSession
from tenon.popart._io import *  # noqa: F403
from tenon.popart._optimizers import *  # noqa: F403
from tenon.popart._options import *  # noqa: F403
from tenon.popart._session import GRADIENT_PREFIX
from tenon.popart._tensors import *  # noqa: F403
from tenon.popart._training import TrainingSession as TrainingSession

__version__ = "3.4.0"
"""The release of PopART whose interface this is."""

defaultAiGraphcoreOpset = 1
popart_exception = Error


class OutOfMemoryException(Error):
    """Programs catch it. It is about an IPU's tiles, so nothing here raises it."""


class Logger:
    """Passes a program's own messages to Python's logging. Tenon's do not go through it."""

    def __init__(self, name: str) -> None:
        self._logger = logging.getLogger(f"popart.{name}")
        self.debug, self.info, self.warn = self._logger.debug, self._logger.info, self._logger.warning
        self.error, self.critical = self._logger.error, self._logger.critical

    def setLevel(self, level: str) -> None:
        self._logger.setLevel({"TRACE": logging.DEBUG, "OFF": logging.CRITICAL + 1}.get(level) or level)


def getLogger(name: str = "all") -> Logger:
    return Logger(name)


def versionString() -> str:
    return __version__


def reservedGradientPrefix() -> str:
    return GRADIENT_PREFIX


def install() -> None:
    """From here on, `import popart` gives this package, and so does `import popart_core`."""
    install_as(__name__, "popart")
    install_as(__name__, "popart_core")
