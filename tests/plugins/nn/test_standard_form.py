import onnx

from support import Text, assert_close, cli, random


def test_ops_that_run_as_internal_ones_are_saved_as_themselves(tmp_path):
    model = """g (float[N, 2, 5, 5] x) => (float[N, 1, 8, 8] y)
        <float[1, 2, 1, 1] w = {2, -1}, float[1] one = {1}, float[4] scales = {1, 1, 2, 2}> {
        convolved = Conv(x, w)
        normalized = InstanceNormalization(convolved, one, one)
        pooled = MaxPool <kernel_shape = [2, 2]> (normalized)
        y = Upsample(pooled, scales)
    }"""
    case = Text(model, opset=9, x=random(2, 2, 5, 5))
    onnx.save(case.model, tmp_path / "in.onnx")
    cli("convert", tmp_path / "in.onnx", "--standard", "-o", tmp_path / "out.onnx")
    converted = onnx.load(tmp_path / "out.onnx")
    onnx.checker.check_model(converted, full_check=True)
    assert [node.op_type for node in converted.graph.node] == ["Conv", "InstanceNormalization", "MaxPool", "Resize"]
    assert_close(Text(converted, **case.feed).run(), case.run())
