"""What the tests share. `support.ops` shows how to test an op."""

from support.command import BUILD, ROOT, cli
from support.ops import Const, Op, Text, assert_close, in_bf16, parse, random

__all__ = ["BUILD", "ROOT", "Const", "Op", "Text", "assert_close", "cli", "in_bf16", "parse", "random"]
