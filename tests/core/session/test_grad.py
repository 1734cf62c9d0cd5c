"""Gradient graphs: of inner values, and of other gradient graphs."""

import numpy as np
import pytest

import tenon
from support import assert_close, random
from support.training import with_weights


def gradients(model, of, wrt, feed):
    session = tenon.InferenceSession(tenon.grad(model, of, wrt))
    return session.run([f"{name}.grad" for name in wrt], feed)


def test_inner_values_have_gradients_of_their_own_though_equal_or_constant():
    x, w, seed = random(3), random(3), random(3)
    text = """g (float[N] x) => (y) {
        a = Tanh(x)  twin = Tanh(x)  same = Identity(a)  fixed = Constant <value_float = 2.0> ()  unused = Neg(x)
        p = Mul(same, w)  q = Mul(twin, fixed)  y = Sum(p, q, a)
    }"""
    wrt = ["a", "twin", "same", "fixed", "unused", "x"]
    a = np.tanh(x)
    expected = [seed * (w + 1), seed * 2, seed * w, (seed * a).sum(), 0 * x, seed * (w + 3) * (1 - a * a)]
    assert_close(gradients(with_weights(text, w=w), ["y"], wrt, {"x": x, "y.grad": seed}), expected)


def test_an_inner_value_that_is_no_float_is_refused():
    with pytest.raises(tenon.Error, match="'s' has the type int64"):
        tenon.grad(with_weights("g (float[3] x) => (y) { s = Shape(x)  y = Reshape(x, s) }"), ["y"], ["s"])


def test_a_gradient_graph_has_a_gradient_graph_with_names_of_its_own():
    x, ones = random(5), np.ones(5, np.float32)
    first = tenon.grad(with_weights("g (float[N] x) => (y) { y = Sin(x) }"), ["y"], ["x"])
    second = tenon.grad(first, ["x.grad"], ["x"])
    session = tenon.InferenceSession(tenon.grad(second, ["x.grad2"], ["x"]))
    assert [output.name for output in session.get_outputs()] == ["y", "x.grad", "x.grad2", "x.grad3"]
    feed = {"x": x, "y.grad": ones, "x.grad.grad": ones, "x.grad2.grad": ones}
    assert_close(session.run(None, feed), [np.sin(x), np.cos(x), -np.sin(x), -np.cos(x)])
