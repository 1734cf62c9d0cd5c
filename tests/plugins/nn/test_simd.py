"""This folder's tests on the baseline instruction set. tests/sanitize runs them on AVX2."""

from pathlib import Path

from support.command import pytest_with_simd


def test_baseline():
    pytest_with_simd("baseline", Path(__file__).parent, f"--ignore={__file__}")
