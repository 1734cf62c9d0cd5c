"""What opset 29 added to the scatters and gathers."""

import numpy as np
import pytest

from support import Op, random
from support.peers import reference_outputs


@pytest.mark.parametrize("dtype", [np.float32, np.int8, np.int64])
def test_the_mean_of_a_scatter(dtype):
    data, updates = (random(*shape, dtype=dtype, low=-128, high=128) for shape in ((4, 3), (6, 3)))
    elements, rows = random(6, 3, dtype=np.int64, low=-4, high=3), random(6, 1, dtype=np.int64, low=0, high=3)
    for op, indices in (("ScatterElements", elements), ("ScatterND", rows)):
        case = Op(op, data, indices, updates, opset=29, reduction="mean")
        case.check(*reference_outputs(case))


def test_tuples_of_int32():
    data, indices = random(4, 3), np.int32([[3], [-4]])
    Op("GatherND", data, indices, opset=29).check(data[[3, 0]])
    Op("ScatterND", data, indices, data[1:3], opset=29).check(data[[2, 1, 2, 1]])
