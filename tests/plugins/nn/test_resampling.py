import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from support import Const, Op, random


def check_against_onnx(case, **options):
    case.check(*ReferenceEvaluator(case.model).run(None, case.feed), **options)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("transform", ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"])
def test_resize_to_sizes(mode, transform):
    attributes = {"mode": mode, "coordinate_transformation_mode": transform}
    check_against_onnx(Op("Resize", random(1, 2, 5, 4), None, None, [1, 2, 3, 7], **attributes))


@pytest.mark.parametrize(
    "attributes",
    [
        {"mode": "linear", "antialias": 1},
        {"mode": "cubic", "antialias": 1, "exclude_outside": 1, "cubic_coeff_a": -0.5},
        {"mode": "linear", "coordinate_transformation_mode": "half_pixel_symmetric"},
        {"nearest_mode": "ceil"},
        {"nearest_mode": "round_prefer_ceil"},
    ],
)
def test_resize_by_scales(attributes):
    check_against_onnx(Op("Resize", random(2, 9, 3), None, [0.4, 1.5], axes=[1, 2], **attributes), wrt=[0])


def test_crop_and_aspect_ratio():
    crop = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 9.0, "mode": "linear"}
    check_against_onnx(Op("Resize", random(4, 5), [0.2, -0.3, 1.4, 0.9], None, [4, 6], **crop), wrt=[0])
    check_against_onnx(Op("Resize", random(4, 6), None, None, [7, 7], keep_aspect_ratio_policy="not_larger"))


def test_aligned_corners_stay_corners_at_a_fractional_length():
    attributes = {"mode": "linear", "coordinate_transformation_mode": "align_corners"}
    Op("Resize", np.float32([1, 2, 3, 4]), None, [0.6], **attributes).check_values([1, 4])


def test_scales_are_not_more_exact_than_their_type():
    x = np.arange(10, dtype=np.int32)
    Op("Resize", x, [0.7], opset=10).check(x[np.arange(7) * 10 // 7])
    Op("Resize", x, [0.6], opset=10).check(x[np.arange(6) * 10 // 6])


def test_integers_round_and_saturate():
    check_against_onnx(Op("Resize", np.uint8([0, 255, 255, 0, 7]), None, None, [9], mode="cubic"))


def test_upsample():
    x = random(1, 1, 2, 3)
    expected = x.repeat(2, 2).repeat(3, 3)
    Op("Upsample", x, Const([1.0, 1.0, 2.0, 3.0]), opset=9).check(expected, wrt=[0])
    Op("Upsample", x, scales=[1.0, 1.0, 2.0, 3.0], opset=7).check(expected)
    Op("Upsample", x, height_scale=2.0, width_scale=3.0, opset=6).check(expected)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("align", [0, 1])
def test_grid_sample(mode, padding, align):
    torch = pytest.importorskip("torch")
    x, grid = random(2, 3, 4, 5), 1.5 * random(2, 3, 4, 2)
    name = mode if mode == "nearest" else "bi" + mode
    expected = torch.nn.functional.grid_sample(torch.tensor(x), torch.tensor(grid), name, padding, bool(align)).numpy()
    Op("GridSample", x, grid, mode=mode, padding_mode=padding, align_corners=align).check(expected)
    Op("GridSample", x, grid, mode=name, padding_mode=padding, align_corners=align, opset=16).check_values(expected)


def test_grid_sample_of_volumes_and_far_points():
    check_against_onnx(Op("GridSample", random(1, 2, 3, 4, 2), random(1, 2, 2, 3, 3)))
    far = np.float32([[[[1e30, 0], [-np.inf, 0]]]])
    Op("GridSample", random(1, 1, 3, 3), far).check_values([[[[0, 0]]]])


@pytest.mark.parametrize("align", [0, 1])
def test_affine_grid(align):
    check_against_onnx(Op("AffineGrid", random(2, 2, 3), [2, 1, 3, 4], align_corners=align, fixed=True))
    check_against_onnx(Op("AffineGrid", random(1, 3, 4), Const([1, 1, 2, 3, 4]), align_corners=align))


def test_refusals():
    x = random(1, 1, 2, 2)
    Op("Resize", x).refuses("scales", "sizes")
    Op("Resize", x, None, [1.0, 2.0]).refuses("2 elements", "4 axes")
    Op("Resize", x, None, [1.0, 1.0, -2.0, 1.0]).refuses("positive", "-2")
    Op("Resize", x, None, None, [1, 1, -2, 1]).refuses("negative", "-2")
    Op("Resize", x, None, None, [1, 1, 1, 2**40]).refuses(str(2**40))
    Op("Resize", x, None, None, [3, 3], axes=[2, -2]).refuses("repeats axis 2")
    Op("Resize", x, None, None, [1, 1, 3, 3], mode="area").refuses("mode", "area")
    Op("GridSample", x, random(1, 2, 2, 3)).refuses("grid", "2 coordinates")
    Op("GridSample", x, random(2, 2, 2, 2)).refuses("batch sizes")
