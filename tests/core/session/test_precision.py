"""Between the ops of a float16 model, values stay float32."""

import numpy as np
import pytest

import tenon
from support import assert_close
from support.training import with_weights

X = np.float16([[300, 1, 2, 3], [-400, 500, 1, 0]])
WIDE = X.astype(float)
NORM = WIDE / np.sqrt((WIDE**2).mean(1, keepdims=True))


def run(body, optimize=True, **constants):
    model = with_weights(f"g (float16[N, 4] x) => (y) {{ {body} }}", **constants)
    return tenon.InferenceSession(model, optimize=optimize).run(None, {"x": X})[0]


@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize(
    "squares",
    [
        "p = Mul(x, x)",
        "p = Pow(x, two)",
        "q = Mul(x, x)  t = Transpose(q)  p = Transpose(t)",
        "q = Mul(x, x)  a, b = Split <axis = 1, num_outputs = 2> (q)  p = Concat <axis = 1> (b, a)",
        "q = Mul(x, x)  low = Less(q, two)  p = Where(low, q, q)",
        "big = Mul(large, large)  q = Mul(x, x)  r = Mul(q, big)  p = Div(r, big)",
    ],
)
def test_a_norm_that_is_spelt_out_does_not_overflow(squares, optimize):
    body = f"{squares}  m = ReduceMean(p, last)  s = Sqrt(m)  y = Div(x, s)"
    found = run(body, optimize, two=np.array(2, np.float16), large=np.array(1000, np.float16), last=np.array([-1]))
    assert_close([found], [NORM.astype(np.float16)])


def test_nor_does_an_expansion():
    assert_close(
        [run("y = ReduceL2(x, last)", last=np.array([-1]))], [np.float16(np.linalg.norm(WIDE, axis=1, keepdims=True))]
    )
    centred = WIDE - WIDE.mean()
    assert_close([run("y = MeanVarianceNormalization <axes = [0, 1]> (x)")], [np.float16(centred / centred.std())])


def test_an_explicit_cast_still_rounds():
    found = run("w = Cast <to = 1> (x)  q = Mul(w, w)  h = Cast <to = 10> (q)  y = Sqrt(h)")
    assert np.array_equal(np.isinf(found), abs(X) > 256)


def test_a_cast_to_the_same_type_does_nothing():
    assert np.array_equal(run("q = Mul(x, x)  h = Cast <to = 10> (q)  y = Sqrt(h)"), abs(X))
