"""Finding, loading and refusing packs."""

import json
import re
import shutil
import subprocess

import numpy as np
import onnx
import pytest

import tenon
from support import BUILD, ROOT, Op, assert_close, cli, random
from support.packs import pack_of_tests
from support.training import with_weights

PLUGINS = BUILD / "lib" / "tenon" / "plugins"
RECIPES = {"plugins": [pack_of_tests("recipes")]}


@pytest.fixture
def moved(tmp_path):
    """A copy of the built tree, and a function that runs its command."""
    shutil.copytree(BUILD / "lib", tmp_path / "lib")
    (tmp_path / "bin").mkdir()
    shutil.copy(BUILD / "bin" / "tenon", tmp_path / "bin")
    return lambda *arguments: subprocess.run([tmp_path / "bin/tenon", *arguments], capture_output=True, text=True)


def test_without_the_rnn_pack_lstm_is_missing(tmp_path, moved):
    (tmp_path / "lib/tenon/plugins/tenon_rnn.so").unlink()
    done = moved("inspect", ROOT / "configs/fashion_lstm.onnxtxt")
    assert done.returncode == 1 and "missing" in done.stderr and "LSTM" in done.stderr


def test_the_core_has_no_op(tmp_path, moved):
    shutil.rmtree(tmp_path / "lib/tenon/plugins")
    assert json.loads(moved("ops", "--json").stdout) in ([], {"ops": []})


def test_the_core_names_no_op_but_the_formats_alias():
    ops = set(re.findall(r"^\| ([A-Z]\w+) \|", (ROOT / "docs/operators.md").read_text(), re.MULTILINE))
    named = {
        (file.name, word)
        for file in (ROOT / "core").rglob("*.?pp")
        for word in re.findall(r'"(?:[a-z]+\.)*([A-Z]\w+)[":]', file.read_text())
        if word in ops
    }
    assert named == {("write.cpp", "Identity")}


def test_the_builder_takes_its_own_nodes_from_roles():
    b = tenon.Builder(plugins=[pack_of_tests("roles")])
    b.output(b.checkpoint(b.Mul(b.constant(np.float32([1, 2])), 3)))
    nodes = onnx.load_from_string(b.to_bytes()).graph.node
    assert [node.op_type for node in nodes] == ["Literal", "Literal", "Mul", "Same"]
    assert_close(tenon.InferenceSession(b, plugins=[pack_of_tests("roles")]).run(None, {})[0], np.float32([3, 6]))


@pytest.mark.parametrize("pack", sorted(PLUGINS.glob("*.so")), ids=lambda file: file.stem)
def test_a_pack_exports_one_symbol_and_links_nothing_of_the_core(pack):
    symbols = subprocess.check_output(["nm", "-D", "--defined-only", "--format=just-symbols", pack], text=True)
    assert symbols.split() == ["tenon_pack_entry"]
    assert "libtenon" not in subprocess.check_output(["readelf", "-d", pack], text=True)


def test_broken_packs_are_refused_and_the_others_load(tmp_path):
    whole = (PLUGINS / "tenon_optim.so").read_bytes()
    (tmp_path / "copying.so").write_bytes(whole[: len(whole) // 2])
    (tmp_path / "text.so").write_text("not a library")
    subprocess.check_call(["cc", "-shared", "-x", "c", "/dev/null", "-o", tmp_path / "no_entry.so"])
    folders = [tmp_path, pack_of_tests("half_done"), pack_of_tests("from_the_future")]
    done = cli("ops", *(f"--plugins={folder}" for folder in folders))
    for reason in ("cut short", "not a shared library", "tenon_pack_entry", "'Undeclared'", "needs version 1."):
        assert reason in done.stderr
    assert "LSTM" in done.stdout and "Fine" not in done.stdout


def test_a_missing_gradient_is_an_error_and_no_zero():
    with pytest.raises(tenon.Error, match="Opaque.*no pack has a gradient rule"):
        Op("com.test.Opaque", random(2), options=RECIPES).gradients(random(2))


def test_a_pack_adds_a_loss_and_an_optimizer():
    w = random(3)
    model = with_weights("g (float[N, 3] x) => (float[N, 3] y) { y = Mul(x, w) }", w=w)
    loss = {"type": "quartic", "output": "y", "target": "t", "factor": 2}
    trainer = tenon.TrainingSession(model, loss=loss, optimizer={"type": "sign_sum", "lr": 0.01}, **RECIPES)
    total = 0
    for _ in range(5):
        x, t = random(4, 3), random(4, 3)
        assert trainer.step({"x": x, "t": t}) == pytest.approx(2 * np.mean((x * w - t) ** 4), rel=1e-5)
        total = total + ((x * w - t) ** 3 * x).sum(0)
        w = w - np.float32(0.01) * np.sign(total)
    assert_close(trainer.weights()["w"], w)
