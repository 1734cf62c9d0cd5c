"""Random tensors: their distributions, and what they depend on."""

import numpy as np
import pytest
from onnx import TensorProto

from support import Op

COUNT = 50_000


def test_normal():
    for op in (
        Op("RandomNormal", shape=[COUNT], mean=2.0, scale=3.0),
        Op("RandomNormalLike", np.zeros(COUNT, np.int32), dtype=TensorProto.DOUBLE, mean=2.0, scale=3.0),
    ):
        y = op.run()[0]
        assert (y.mean(), y.std()) == pytest.approx((2, 3), abs=0.06)
        assert (abs(y - 2) < 3).mean() == pytest.approx(0.6827, abs=0.01)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_uniform_stays_below_its_upper_bound(dtype):
    y = Op("RandomUniformLike", np.zeros(COUNT, dtype)).run()[0]
    assert y.dtype == dtype and 0 <= y.min() and y.max() < 1
    assert np.histogram(y.astype(float), 4, (0, 1))[0] / COUNT == pytest.approx([0.25] * 4, abs=0.01)


def test_numbers_depend_on_the_seeds_and_not_on_the_threads():
    def draw(own_seed, **options):
        return Op("RandomUniform", shape=[COUNT], low=-2.0, high=4.0, seed=own_seed).run(**options)[0]

    first = draw(1.0, threads=1)
    assert first.mean() == pytest.approx(1, abs=0.04)
    assert (first == draw(1.0, threads=2)).all()
    assert (first != draw(2.0)).mean() > 0.99
    assert (first != draw(1.0, seed=5)).mean() > 0.99


def test_bernoulli():
    y = Op("Bernoulli", np.tile(np.float32([0, 0.3, 1]), (COUNT, 1)), dtype=TensorProto.BOOL).run()[0]
    assert y.dtype == bool and not y[:, 0].any() and y[:, 2].all()
    assert y[:, 1].mean() == pytest.approx(0.3, abs=0.01)
    Op("Bernoulli", [1.5]).refuses("1.5", "[0, 1]")


def test_multinomial():
    logits = np.float32([[1000, 1000 + np.log(3), -np.inf], [-np.inf, 0, 0]])
    y = Op("Multinomial", logits, sample_size=COUNT).run()[0]
    shares = np.array([np.bincount(row, minlength=3) for row in y]) / COUNT
    assert y.dtype == np.int32 and shares[0, 2] == shares[1, 0] == 0
    assert shares == pytest.approx(np.array([[0.25, 0.75, 0], [0, 0.5, 0.5]]), abs=0.01)
    Op("Multinomial", np.float32([[-np.inf]])).refuses("row 0")
