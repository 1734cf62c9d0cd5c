"""Views, results in place and parts made inside a concatenation never overwrite what is still needed."""

import numpy as np
import pytest

from support import Text, random

WIDTH = 16  # rows keep the alignment that a part needs to be made in place


def grow(values, pick):
    """A node on some of the values, and its result."""
    a, b, c = (pick(list(values)) for _ in range(3))
    x, y, z = values[a], values[b], values[c]
    choices = [
        (f"Neg({a})", -x),
        (f"CumSum({a}, one)", x.cumsum(1)),
        (f"Concat <axis = 0> ({a}, {b})", np.concatenate([x, y])),
        (f"Concat <axis = 0> ({a}, {b}, {c})", np.concatenate([x, y, z])),
        (f"Slice({a}, start, end)", x[:1]),
        (f"Slice({a}, last, beyond)", x[-1:]),
    ]
    if len(x) == len(y) or len(y) == 1:
        choices += [(f"Sub({a}, {b})", x - y)] * 2
    return pick(choices)


@pytest.mark.parametrize("seed", range(100))
def test_random_graph(seed):
    generator = np.random.default_rng(seed)

    def pick(options):
        return options[generator.integers(len(options))]

    # Whole numbers, so that every order of summation gives the same.
    x = random(2, WIDTH, dtype=np.int8, low=-3, high=4).astype(np.float64)
    values, lines = {"x": x}, []
    for i in range(12):
        recent = dict(list(values.items())[-4:])
        node, values[f"v{i}"] = grow(recent, pick)
        lines.append(f"v{i} = {node}")
    outputs = sorted({"v11", "v10", pick(list(values)[1:])})
    constants = (
        "int64 one = {1}, int64[1] start = {0}, int64[1] end = {1}, int64[1] last = {-1}, int64[1] beyond = {999999}"
    )
    text = f"g (double[N, {WIDTH}] x) => ({', '.join(outputs)}) <{constants}> {{ {' '.join(lines)} }}"
    Text(text, x=x).check_values(*(values[name] for name in outputs), tolerance=0)
