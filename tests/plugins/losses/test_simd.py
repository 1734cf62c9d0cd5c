"""Runs this folder's test_vector_* on the instruction sets below this processor's best."""

from pathlib import Path

import pytest

from support.command import pytest_with_simd


@pytest.mark.parametrize("target", ["avx2", "baseline"])
def test_lower_instruction_set(target):
    pytest_with_simd(target, Path(__file__).parent, "-k", "test_vector_")
