"""What a session is given, and what it writes."""

import onnx
import pytest
from google.protobuf import text_format

import tenon
from support import assert_close, random
from support.training import with_weights


def test_an_optional_input_may_be_left_out():
    model = with_weights("g (optional(float[2]) maybe) => (bool y) { y = OptionalHasElement(maybe) }")
    session = tenon.InferenceSession(model)
    assert [session.run(None, feed)[0].item() for feed in ({}, {"maybe": random(2)})] == [False, True]


def test_protobuf_text_keeps_the_newer_fields(tmp_path):
    model = with_weights("g (float[2] x) => (float[2] y) { y = Neg(x) }")
    for holder in (model.graph, model.graph.node[0], model.graph.input[0]):
        holder.metadata_props.add(key="made by", value='a "tool"')
    onnx.save(model, tmp_path / "theirs.textproto")
    tenon.Builder(tmp_path / "theirs.textproto").save(tmp_path / "ours.textproto")
    graph = text_format.Parse((tmp_path / "ours.textproto").read_text(), onnx.ModelProto()).graph
    assert [holder.metadata_props[0].value for holder in (graph, graph.node[0], graph.input[0])] == ['a "tool"'] * 3
    x = random(2)
    assert_close(tenon.InferenceSession(tmp_path / "ours.textproto").run(None, {"x": x}), [-x])


@pytest.mark.parametrize("name", ["m.textproto", "m.onnxtxt"])
def test_what_could_not_be_read_back_is_not_written(tmp_path, name):
    unknown_field = b"\xf8\x3f\x01"
    builder = tenon.Builder(with_weights("g (float x) => (y) { y = Neg(x) }").SerializeToString() + unknown_field)
    with pytest.raises(tenon.Error, match=r"binary form|use \.onnx"):
        builder.save(tmp_path / name)
    assert not list(tmp_path.iterdir())
