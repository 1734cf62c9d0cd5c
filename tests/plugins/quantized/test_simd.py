"""Runs the tests of the kernels on every instruction set below this processor's best."""

import os
from pathlib import Path

import pytest

from support.command import pytest_with_simd

KERNEL_TESTS = ["test_block_products.py", "test_integer_convolutions.py", "test_integer_products.py", "test_layers.py"]


@pytest.mark.parametrize("target, vnni", [("avx512", "0"), ("avx2", "1"), ("avx2", "0"), ("baseline", "0")])
def test_kernels(target, vnni, monkeypatch):
    monkeypatch.setitem(os.environ, "TENON_VNNI", vnni)
    pytest_with_simd(target, *(Path(__file__).with_name(file) for file in KERNEL_TESTS))
