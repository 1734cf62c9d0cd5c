"""Each graph runs with and without rewrites, at three sets of shapes. Its gradients are compared with finite
differences, and a step of SGD with those gradients. `--graphs 0:20000` tries other seeds."""

import re

import numpy as np
import onnx
import pytest

from support.random_graphs import checks, random_graph, reference
from support.random_graphs.interpreter import run_nodes
from support.random_graphs.shrink import shrink

# NumPy warns of the NaNs of nodes that the generator then drops.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", range(*map(int, metafunc.config.getoption("graphs").split(":"))))


def describe(case, fault):
    text = onnx.printer.to_text(case.model(run_nodes(case.nodes, case.start(0))))
    shapes = {name: [arrays[world].shape for world in case.worlds] for name, arrays in case.inputs.items()}
    without_long_constants = re.sub(r"\{([^{}\n]{60})[^{}\n]+\}", r"{\1...}", text)
    return f"{fault}\n{case.threads} threads, {case.training}, by {case.variables}, {shapes}\n{without_long_constants}"


def test_random_graph(seed):
    case = random_graph(seed)
    if fault := checks.find_fault(case):
        pytest.fail(describe(*shrink(case, fault)), pytrace=False)


def test_a_disagreement_is_found_and_the_graph_shrunk_to_it(monkeypatch):
    monkeypatch.setitem(reference.OPS, "Tanh", np.sin)
    case = next(case for case in map(random_graph, range(100)) if checks.find_fault(case))
    smallest, fault = shrink(case, checks.find_fault(case))
    assert "values" in fault and [node.op for node in smallest.nodes] == ["Tanh"]
