"""What onnxruntime's native module offers."""

from tenon._native import NodeArg  # noqa: F401
from tenon.onnxruntime._errors import *  # noqa: F403
from tenon.onnxruntime._options import *  # noqa: F403
from tenon.onnxruntime._process import *  # noqa: F403
