"""The vector kernels on the instruction sets below this processor's best."""

from pathlib import Path

import pytest

from support.command import pytest_with_simd


@pytest.mark.parametrize("target", ["avx2", "baseline"])
def test_kernels(target):
    chosen = "narrow_float or plain_types or wrap or quantize"
    pytest_with_simd(target, Path(__file__).parent, "-k", chosen)
