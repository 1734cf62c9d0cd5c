import inspect

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper

import tenon
from support import assert_close, parse, random


def run(builder, **feed):
    """The outputs, which must not change when the model is saved."""
    outputs = tenon.InferenceSession(builder).run(None, feed)
    assert_close(tenon.InferenceSession(builder.to_bytes()).run(None, feed), outputs, 0)
    return outputs


def proto(builder):
    return onnx.load_from_string(builder.to_bytes())


@pytest.fixture
def b():
    """With the input x and the weight w."""
    builder = tenon.Builder()
    builder.input("x", np.float32, ["batch", 3])
    builder.weight("w", np.arange(12, dtype=np.float32).reshape(3, 4))
    return builder


@pytest.mark.parametrize("opset", [11, 22, None])
def test_a_standard_model_is_valid_and_runs_elsewhere(opset):
    b = tenon.Builder(name="net", opsets={"": opset} if opset else None)
    image = b.input("image", np.float32, ["batch", 2, 6, 6])
    features = b.Relu(b.Conv(image, b.weight("w", random(4, 2, 3, 3)), strides=[2, 2], pads=(1, 1, 1, 1)))
    assert (b.shape(features), b.dtype(features)) == (["batch", 4, 3, 3], np.float32)
    b.output(b.Cast(b.Mul(b.Reshape(features, [0, -1]), 2), to=np.float64))
    onnx.checker.check_model(proto(b), full_check=True)
    feed = {"image": random(5, 2, 6, 6)}
    assert_close(run(b, **feed), onnxruntime.InferenceSession(b.to_bytes()).run(None, feed), 1e-5)


def test_output_counts(b):
    left, right = b.Split("w", axis=1, num_outputs=2)
    values, indices = b.TopK(left, [1])
    assert (b.shape(right), b.shape(values), b.dtype(indices)) == ([3, 2], [3, 1], np.int64)
    steps = b.input("steps", np.float32, [5, "batch", 3])
    w, r = b.weight("", random(1, 8, 3)), b.weight("", random(1, 8, 2))
    assert b.shape(b.LSTM(steps, w, r, hidden_size=2)) == [5, 1, "batch", 2]
    assert b.LSTM(steps, w, r, hidden_size=2, outputs=["", "last"]) == ("", "last")
    assert b.Abort(False) == ()


def test_constants_take_the_type_that_the_op_wants():
    b = tenon.Builder()
    x = b.input("x", np.float16, [2])
    b.output(b.Where([True, False], 1, b.Clip(x, None, 0.5)))
    b.output(b.Gather(b.constant(np.array([7, 8], np.int8)), 1))
    assert_close(run(b, x=np.ones(2, np.float16)), [np.array([1, 0.5], np.float16), np.int8(8)])
    assert b.weights() == []


def test_names(b):
    with b.name_scope("outer"), b.name_scope("inner"):
        assert b.scope_name() == "outer/inner"
        made = [b.Relu("x", name="first"), b.Relu("x"), b.subgraph().Relu("x"), b.input("", np.int32, [])]
    assert made == [f"outer/inner/{name}" for name in ("Relu:0", "Relu:0/1", "Relu:0/2", "input")]
    assert b.input("x", np.float32, []) == "x/1"
    assert proto(b).graph.node[0].name == "outer/inner/first"
    assert (b.inputs(), b.weights(), b.values()) == (["x", made[3], "x/1"], ["w"], made[:2])


def test_a_subgraph_is_inferred_at_each_call(b):
    inner = b.subgraph("inner")
    inner.output(inner.Tanh(inner.input("v")))
    outer = b.subgraph("outer")
    product = outer.MatMul(outer.input("v"), "w")
    outer.output(outer.Call(product, callee=inner))
    outer.output("x")
    assert (outer.dtype(product), outer.shape(product)) == (None, None)

    first, _ = b.Call("x", callee=outer)
    second, same = b.Call(b.input("z", np.float32, [2, 5, 3]), callee=outer)
    assert (b.shape(first), b.shape(second), b.shape(same)) == (["batch", 4], [2, 5, 4], ["batch", 3])
    for name in (first, second, same):
        b.output(name)
    onnx.checker.check_model(proto(b))
    x, z, w = random(2, 3) / 9, random(2, 5, 3) / 9, np.arange(12.0).reshape(3, 4)
    assert_close(run(b, x=x, z=z), [np.tanh(x @ w), np.tanh(z @ w), x])


def test_branches_read_the_enclosing_graph(b):
    then, otherwise = b.subgraph(), b.subgraph()
    then.output(then.MatMul("x", "w"))
    otherwise.output(otherwise.Neg(otherwise.MatMul("x", "w")))
    b.output(b.If(b.input("flag", bool, []), then_branch=then, else_branch=otherwise))
    feed = {"x": random(2, 3), "flag": np.array(False)}
    assert_close(run(b, **feed), onnxruntime.InferenceSession(b.to_bytes()).run(None, feed))


def test_each_call_draws_its_own_random_numbers(b):
    noise = b.subgraph()
    noise.output(noise.RandomNormal(shape=[8]))
    b.output(b.Call(callee=noise))
    b.output(b.Call(callee=noise))
    first, second = run(b, x=random(1, 3))
    assert (first != second).all()


def test_annotations(b):
    with b.annotations(virtual_graph=0, recompute="recompute"), b.annotations(virtual_graph=1):
        assert b.scoped_annotations() == {"__ipu_number": 1, "__recompute_output_in_backward_pass": 2}
        y = b.MatMul("x", "w", __mine=[1.5])
        kept = b.checkpoint(y)
    b.annotate(y, partials_type="half", available_memory=0.25)
    b.annotate(y, available_memory=1)
    assert b.attribute_names(b.Relu(y)) == []
    saved = [{a.name: onnx.helper.get_attribute_value(a) for a in node.attribute} for node in proto(b).graph.node]
    assert saved[0] == {
        "__ipu_number": 1,
        "__recompute_output_in_backward_pass": 2,
        "__mine": [1.5],
        "__partials_type": b"HALF",
        "__available_memory": 1.0,
    }
    assert b.attribute(kept, "__recompute_output_in_backward_pass") == 1


def test_multi_conv_takes_an_annotation_for_each_convolution_or_its_scopes(b):
    x, w = b.constant(random(1, 2, 3)), b.constant(random(2, 2, 1))
    with b.annotations(partials_type="half"):
        y = b.op("ai.graphcore.MultiConv", x, w, None, numConvs=1)
    b.annotate(y, available_memory=[1], conv_dithering=[1])
    assert [b.attribute(y, name) for name in ("__partials_type", "__available_memory")] == ["HALF", [1.0]]
    with pytest.raises(tenon.Error, match="'double'"):
        b.annotate(y, partials_type=["double"])


def test_changing_an_attribute_infers_the_later_nodes_again(b):
    moved = b.Transpose("w", perm=[0, 1])
    y = b.Relu(moved)
    b.output(y)
    b.remove_attribute(moved, "perm")
    assert b.shape(y) == [4, 3]
    assert [size.dim_value for size in proto(b).graph.output[0].type.tensor_type.shape.dim] == [4, 3]
    b.add_attribute(moved, "perm", [0, 1])
    assert (b.shape(y), b.attribute(moved, "perm")) == ([3, 4], [0, 1])


def test_editing_a_loaded_model():
    model = parse("g (float[N, 3] x) => (float[N, 3] y) { h = Relu(x) y = LeakyRelu <alpha = 0.5> (h) }", opset=13)
    onnx.helper.set_model_props(model, {"author": "someone"})
    b = tenon.Builder(model)
    assert (b.inputs(), b.values(), b.shape("h"), b.attribute("y", "alpha")) == (["x"], ["h", "y"], ["N", 3], 0.5)
    b.remove_output("y")
    b.output(b.ReduceMax(b.Sub("h", "x"), axes=[1], keepdims=False))
    b.set_metadata("note", "edited")
    assert tenon.Builder(b.to_bytes()).metadata() == {"author": "someone", "note": "edited"}
    x = random(4, 3)
    assert_close(run(b, x=x), [np.maximum(-x, 0).max(1)])


def test_a_loaded_model_may_have_ops_that_no_pack_offers():
    b = tenon.Builder(parse("g (float[2] x) => (float[2] y) { y = com.absent.Thing(x) }"))
    assert b.dtype(b.Relu("y")) is None
    assert [node.op_type for node in proto(b).graph.node] == ["Thing", "Relu"]


def test_saving(b, tmp_path):
    bias = b.weight("bias", random(4), feedable=True, group="consecutive", group_size=1)
    b.output(b.Add(b.MatMul("x", "w"), bias))
    b.store_externally(["w", bias], "weights.bin")
    b.save(tmp_path / "model.onnx")
    b.save(tmp_path / "model.textproto")

    assert (tmp_path / "weights.bin").stat().st_size == 64
    saved = onnx.load(tmp_path / "model.onnx")
    assert [value.name for value in saved.graph.input] == ["x", "bias"]
    assert b.metadata()["__comm_group_size/bias"] == "1"
    w, added = map(numpy_helper.to_array, saved.graph.initializer)
    x = random(2, 3)
    for name in ("model.onnx", "model.textproto"):
        assert_close(tenon.InferenceSession(tmp_path / name).run(None, {"x": x}), [x @ w + added])
    assert 'op_type: "MatMul"' in b.to_text()


def hidden_tensor(b):
    return b.subgraph("inner").Neg("x")


def unary_subgraph(b):
    body = b.subgraph()
    body.output(body.MatMul(body.input("v"), "w"))
    return body


REFUSALS = [
    (lambda b: b.Sigmod("x"), ["'Sigmod'", "'Sigmoid'"]),
    (lambda b: b.Relu("xx"), ["Relu", "input 0", "'xx'"]),
    (lambda b: b.Relu("x", "x"), ["Relu", "2 inputs"]),
    (lambda b: b.Add("x"), ["Add", "B is missing"]),
    (lambda b: b.MatMul("w", [[1.0]]), ["MatMul", "[3, 4]", "[1, 1]"]),
    (lambda b: b.Reshape("x", [0.5]), ["Reshape", "shape"]),
    (lambda b: b.Softmax("x", axes=1), ["Softmax", "'axes'", "'axis'"]),
    (lambda b: b.Softmax("x", axis=0.5), ["Softmax", "'axis'", "float"]),
    (lambda b: b.Softmax("x", axis={}), ["'axis'", "{}"]),
    (lambda b: b.Relu("x", outputs="w"), ["Relu", "'w'", "taken"]),
    (lambda b: b.Relu("x", outputs=2), ["Relu", "2 outputs"]),
    (lambda b: b.Relu(hidden_tensor(b)), ["Relu", "'inner'"]),
    (lambda b: b.CopyVarUpdate("x", "x"), ["CopyVarUpdate", "'x'", "weight"]),
    (lambda b: b.Call("x", "x", callee=unary_subgraph(b)), ["Call", "2 inputs"]),
    (lambda b: b.Call("w", callee=unary_subgraph(b)), ["Call", "MatMul", "[3, 4]"]),
    (lambda b: b.Call(callee=tenon.Builder().subgraph()), ["Call", "'callee'", "this model"]),
    (lambda b: (body := b.subgraph()).Relu(body.input("v"), alpha=1), ["Relu", "'alpha'"]),
    (lambda b: b.input("v"), ["'v'", "needs a type"]),
    (lambda b: b.input("v", np.float32, [2, -1]), ["'v'", "-1"]),
    (lambda b: b.weight("v", random(2), group="orthogonal"), ["'v'", "group_size"]),
    (lambda b: b.output("y"), ["'y'", "already"]),
    (lambda b: b.remove_output("x"), ["'x'", "not an output"]),
    (lambda b: b.shape("nothing"), ["'nothing'"]),
    (lambda b: b.annotate("x", virtual_graph=0), ["no node", "'x'"]),
    (lambda b: b.annotate("y", virtual_graph=0, available_memory=0), ["available_memory", "above 0"]),
    (lambda b: b.annotate("y", conv_dithering=True), ["conv_dithering", "Conv", "MatMul"]),
    (lambda b: b.annotate("y", serialize_matmul_mode="rows"), ["'rows'", "reducing_dim"]),
    (lambda b: b.annotations(pipline_stage=1), ["'pipline_stage'", "'pipeline_stage'"]),
    (lambda b: b.add_attribute("t", "perm", [0, 1]), ["already", "'perm'"]),
    (lambda b: b.set_attribute("t", "perm", [1, 0]), ["MatMul", "[4, 3]"]),
    (lambda b: b.attribute("y", "alpha"), ["MatMul", "'alpha'"]),
    (lambda b: b.store_externally(["w", "x"], "data"), ["'x'", "not a weight"]),
    (lambda b: b.store_externally(["w", "w"], "data"), ["'w'", "already"]),
    (lambda b: b.store_externally(["w"], "../data"), ["'../data'"]),
    (lambda b: tenon.Builder(opsets={"": 99}), ["99"]),
    (lambda b: tenon.Builder(b, opsets={"": 11}), ["11", "the model has"]),
    (lambda b: tenon.Builder(opsets={"": 11}).Mish("x"), ["Mish", "opset 18"]),
]


@pytest.mark.parametrize(("call", "words"), REFUSALS)
def test_a_wrong_call_names_its_line_and_changes_nothing(b, call, words, tmp_path):
    b.output(b.MatMul("x", b.Transpose("w", perm=[0, 1], outputs="t"), outputs="y"))
    before = b.to_bytes()
    with pytest.raises(tenon.Error) as caught:
        call(b)
    assert str(caught.value).startswith(f"{inspect.getfile(call)}:{call.__code__.co_firstlineno}: ")
    assert all(word in str(caught.value) for word in words), caught.value
    b.save(tmp_path / "after.onnx")
    assert (tmp_path / "after.onnx").read_bytes() == before
    assert b.shape("y") == ["batch", 4]


def test_an_error_in_a_run_names_the_line_that_added_the_node(b):
    b.output(b.Gather("w", b.input("i", np.int64, [])))
    line = inspect.currentframe().f_lineno - 1
    with pytest.raises(tenon.Error, match=f"test_builder.py:{line}: .*Gather"):
        run(b, x=random(1, 3), i=np.array(7))
