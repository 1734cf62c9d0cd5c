"""Runs the tests of the vector kernels on the instruction sets below this processor's best."""

import os
from pathlib import Path

import pytest

from support import cli
from support.command import pytest_with_simd

KERNEL_TESTS = {
    "test_unary.py": [
        "test_vector_functions_are_accurate_over_all_floats",
        "test_gated_activations_reach_their_limits",
    ],
    "test_binary.py": ["test_broadcasting", "test_comparisons_and_nan"],
    "test_reduce.py": ["test_every_set_of_axes", "test_extremes_keep_nan"],
    "test_matmul.py": ["test_every_edge_of_the_tiles", "test_epilogues"],
    "test_bf16.py": ["test_every_edge_of_the_tiles", "test_rounding_is_to_the_nearest_even"],
    "test_along_axis.py": ["test_long_searches_with_ties_and_nan"],
}


@pytest.mark.parametrize("target", ["avx2", "baseline"])
def test_kernels(target):
    tests = [f"{Path(__file__).with_name(file)}::{name}" for file, names in KERNEL_TESTS.items() for name in names]
    pytest_with_simd(target, *tests)


def test_an_unknown_target_is_named():
    done = cli("packs", env=os.environ | {"TENON_SIMD": "sse9"})
    assert "TENON_SIMD is 'sse9'" in done.stdout + done.stderr
