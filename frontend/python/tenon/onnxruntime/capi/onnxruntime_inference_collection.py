"""Where onnxruntime defines these classes."""

from tenon.onnxruntime._session import InferenceSession
from tenon.onnxruntime._values import IOBinding, OrtValue

__all__ = ["IOBinding", "InferenceSession", "OrtValue"]
