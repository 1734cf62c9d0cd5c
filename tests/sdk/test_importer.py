"""A vendor's import rule."""

import os

import onnx
import pytest

import tenon
from support import cli, random
from support.packs import pack_of_tests
from support.training import CROSS_ENTROPY, LINEAR, with_weights

PACK = pack_of_tests("importer")


def trained(roles, **settings):
    model = with_weights(LINEAR, w=random(5, 3), b=random(3))
    for name, role in roles.items():
        info = onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)
        info.metadata_props.add(key="acme.role", value=role)
        model.graph.value_info.append(info)
    return sorted(tenon.TrainingSession(model, loss=CROSS_ENTROPY, optimizer="sgd", **settings).weights())


def test_it_marks_and_names_initializers():
    roles = {"w": "table", "b": "offset"}
    assert trained(roles) == ["b", "w"]
    assert trained(roles, plugins=[PACK]) == ["b"]
    assert trained(roles, plugins=[PACK], trainable=["table", "off*"]) == ["b", "w"]


def test_its_error_reaches_the_user():
    with pytest.raises(tenon.Error, match="'b' may not be trained"):
        trained({"b": "secret"}, plugins=[PACK])


def test_a_table_without_its_size_refuses_the_pack():
    done = cli("packs", "--plugins", PACK, env=os.environ | {"TENON_TEST_FAULT": "size"})
    assert "refused" in done.stdout and "sizeof(TenonImporter)" in done.stdout
