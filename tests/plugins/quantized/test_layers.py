"""What stands between a DequantizeLinear and a QuantizeLinear, against the same in NumPy.

The scales are powers of two, so that both are exact and ties occur.
"""

import numpy as np
import pytest

from support import Text, random
from support.training import with_weights
from support.windows import windows

pytestmark = pytest.mark.parametrize("dtype", [np.uint8, np.int8])


def any_bytes(dtype, *shape):
    return random(*shape, dtype=dtype, low=np.iinfo(dtype).min, high=np.iinfo(dtype).max + 1)


def check(nodes, reference, a, b=None, scale=0.25, zero=5):
    """`nodes` compute z from the floats a and b."""
    dtype = a.dtype.type
    b = a if b is None else b
    inputs = ", ".join(
        f"{x.dtype}[{', '.join('?' * x.ndim)}] {name}".replace("[]", "") for name, x in {"qa": a, "qb": b}.items()
    )
    text = f"""g ({inputs}) => ({a.dtype}[] y) {{
        a = DequantizeLinear(qa, a_scale, a_zero)
        b = DequantizeLinear(qb, b_scale, b_zero)
        {nodes}
        y = QuantizeLinear(z, y_scale, y_zero)
    }}"""
    constants = {"a_scale": np.float32([0.125]), "b_scale": np.float32(0.5), "y_scale": np.float32(scale)}
    constants |= {"a_zero": dtype([99]), "b_zero": b.dtype.type(2), "y_zero": dtype(zero)}
    steps = np.rint(reference((a - 99.0) / 8, (b - 2.0) / 2) / scale) + zero
    expected = steps.clip(np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)
    Text(with_weights(text, **{name: np.asarray(x) for name, x in constants.items()}), qa=a, qb=b).check_values(
        expected
    )


@pytest.mark.parametrize("op, reference", [("Add", np.add), ("Sub", np.subtract), ("Mul", np.multiply)])
@pytest.mark.parametrize("shapes", [((3, 77), (3, 77)), ((2, 1), (2, 37)), ((300, 301), (301,)), ((19,), ()), ((), ())])
def test_arithmetic(dtype, op, reference, shapes):
    check(f"z = {op}(a, b)", reference, any_bytes(dtype, *shapes[0]), any_bytes(np.int8, *shapes[1]), scale=1)


def test_bounds_narrow_the_range(dtype):
    nodes = """s = Add(a, b)  low = Constant <value_float = -3.0> ()  high = Constant <value_float = 6.1> ()
        c = Clip(s, low, high)  z = Relu(c)"""
    check(nodes, lambda a, b: (a + b).clip(0, 6.1), any_bytes(dtype, 999), any_bytes(dtype, 999) // 8)


@pytest.mark.parametrize("scale, zero", [(0.125, 99), (0.25, 5)])
@pytest.mark.parametrize("channels", [3, 83])
def test_maxima(dtype, scale, zero, channels):
    nodes = "z = MaxPool <kernel_shape = [3, 2], strides = [2, 1], pads = [1, 0, 1, 1]> (a)"
    x = any_bytes(dtype, 2, channels, 7, 6)
    check(nodes, lambda a, _: windows(a, [3, 2], [2, 1], None, [1, 0, 1, 1], -np.inf).max(-1), x, None, scale, zero)


@pytest.mark.parametrize("counts_padding", [0, 1])
def test_means(dtype, counts_padding):
    nodes = f"z = AveragePool <kernel_shape = [2, 2], pads = [1, 0, 1, 1], count_include_pad = {counts_padding}> (a)"
    fill = 0 if counts_padding else np.nan
    check(
        nodes,
        lambda a, _: np.nanmean(windows(a, [2, 2], pads=[1, 0, 1, 1], fill=fill), -1),
        any_bytes(dtype, 2, 19, 4, 5),
    )


def test_movement(dtype):
    nodes = "t = Transpose(a)  c = Concat <axis = 1> (t, b)  z = Flatten <axis = 0> (c)"
    check(nodes, lambda a, b: np.hstack([a.T, b]).reshape(1, -1), any_bytes(dtype, 19, 3), any_bytes(dtype, 3, 5))
