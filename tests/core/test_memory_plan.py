"""Views, results in place and parts made inside a concatenation never overwrite what is still needed."""

import numpy as np
import pytest

import tenon
from support import Text, assert_close, random
from support.training import with_weights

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


@pytest.mark.parametrize("last", ["Sub(c, a)", "Sub(a, c)", "Mul(d, a)", "Sum(d, a, a)"])
def test_an_op_in_place_on_a_concatenation_still_reads_its_part(last):
    x, rest = random(1, 768), random(40, 768)
    a = np.tanh(x)
    c = np.concatenate([a, rest])
    d = np.concatenate([c, rest])
    expected = {"Sub(c, a)": c - a, "Sub(a, c)": a - c, "Mul(d, a)": d * a, "Sum(d, a, a)": d + 2 * a}[last]
    text = f"""g (float[1, 768] x, float[40, 768] rest) => (y) {{
        a = Tanh(x)  c = Concat <axis = 0> (a, rest)  d = Concat <axis = 0> (c, rest)  y = {last} }}"""
    Text(text, x=x, rest=rest).check_values(expected)


def test_one_plan_follows_sizes_that_creep_jump_vanish_and_come_back():
    w = random(16, 16)
    text = """g (float[N, 16] x, float[M, 16] past) => (y, present, order, found) <int64 zero = {0}, int64 one = {1}> {
        p = MatMul(x, w)
        present = Concat <axis = 0> (past, p)
        shape = Shape(present)
        length = Gather(shape, zero)
        order = Range(zero, length, one)
        ones = ConstantOfShape <value = float[1] {1}> (shape)
        t = Tanh(present)
        y = Add(t, ones)
        positive = Relu(x)
        found = NonZero(positive)
    }"""
    session = tenon.InferenceSession(with_weights(text, w=w))
    creeping = [(1, m) for m in (*range(40), *range(1000, 1040))]
    for n, m in [*creeping, (0, 0), (300, 9000), (1, 3), (2, 3), (1, 3), (0, 5), (2, 3), (1, 3), (300, 9000)]:
        x, past = random(n, 16), random(m, 16)
        present = np.concatenate([past, x.astype(float) @ w])
        expected = [np.tanh(present) + 1, present, np.arange(n + m), np.array(np.nonzero(x > 0))]
        assert_close(session.run(None, {"x": x, "past": past}), expected)
