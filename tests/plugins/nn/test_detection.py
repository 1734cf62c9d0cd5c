import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from support import Op, random


@pytest.mark.parametrize("mode", ["avg", "max"])
@pytest.mark.parametrize(("opset", "ratio"), [(22, 0), (22, 2), (10, 0)])
def test_roi_align(mode, opset, ratio):
    inputs = random(2, 2, 6, 7), np.float32([[0.4, 1, 9, 8.2], [-5, 3, 16, 3.5]]), [1, 0]
    attributes = {"mode": mode, "output_height": 2, "output_width": 3, "spatial_scale": 0.5, "sampling_ratio": ratio}
    transform = "half_pixel" if opset > 10 else "output_half_pixel"
    newest = Op("RoiAlign", *inputs, coordinate_transformation_mode=transform, **attributes)
    expected = ReferenceEvaluator(newest.model).run(None, newest.feed)
    Op("RoiAlign", *inputs, opset=opset, **attributes).check(*expected, wrt=[0])


def test_max_roi_pool():
    x = random(2, 3, 6, 6)
    inside = x[1, :, 1:5, 2:6].reshape(3, 2, 2, 2, 2).max((2, 4))
    rois = np.float32([[1, 4, 2, 10, 8], [0, 20, 20, 30, 30]])
    Op("MaxRoiPool", x, rois, pooled_shape=[2, 2], spatial_scale=0.5).check(np.stack([inside, 0 * inside]), wrt=[0])


@pytest.mark.parametrize("centered", [0, 1])
def test_non_max_suppression(centered):
    boxes, scores = random(2, 30, 4, low=1, high=4), random(2, 3, 30)
    case = Op("NonMaxSuppression", boxes, scores, [6], [0.25], [-0.5], center_point_box=centered)
    case.check(*ReferenceEvaluator(case.model).run(None, case.feed))
    Op("NonMaxSuppression", boxes, scores).check(np.zeros((0, 3), np.int64))


def test_refusals():
    x, box = random(1, 1, 4, 4), np.float32([[0, 0, 2, 2]])
    Op("RoiAlign", x, box, [1]).refuses("batch index 1")
    Op("RoiAlign", x, box * np.nan, [0]).refuses("nan", "out of range")
    Op("RoiAlign", x, box[:, :3], [0]).refuses("rois", "[1, 3]")
    Op("NonMaxSuppression", box[None], random(1, 1, 2)).refuses("boxes", "[1, 2, 4]")
    Op("NonMaxSuppression", box[None], random(1, 1, 1), [1], [2.0]).refuses("iou_threshold is 2")
