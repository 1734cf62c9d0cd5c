import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

import tenon
from support import ROOT, assert_close, cli, parse, random

TEXT = """<ir_version: 8, opset_import: ["" : 17]>
g (float[N, 2] x, float[2] b) => (float[N, 2] y) {
  s = Add (x, b)
  y = Relu (s)
}"""
X, B = np.array([[1, -2], [0.5, 4]], np.float32), np.array([1, 0], np.float32)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("m.onnxtxt").write_text(TEXT)
    np.savez("in.npz", x=X, b=B)


@pytest.mark.parametrize(
    "arguments",
    [[], ["trian"], ["run"], ["run", "m.onnxtxt", "--nope"], ["grad", "m.onnxtxt"], ["packs", "--threads", "x"]],
    ids=str,
)
def test_bad_usage(arguments):
    done = cli(*arguments, status=2)
    assert done.stderr and not done.stdout


def test_help_and_version():
    assert "--resume" in cli("train", "--help").stdout
    assert cli("--version").stdout == f"tenon {tenon.__version__}\n"


def test_run_prints():
    assert cli("run", "m.onnxtxt", "-i", "in.npz").stdout == "y: float32[2, 2]\n[[2, 0],\n [1.5, 4]]\n"


def test_run_a_session_file_with_separate_inputs_and_an_inner_value():
    Path("s.yaml").write_text("model: m.onnxtxt")
    np.save("x.npy", X)
    np.save("a=b.npy", B)
    cli("run", "-i", "x=x.npy", "-i", "b=a=b.npy", "s.yaml", "--fetch", "s", "-o", "out.npz")
    assert_close(np.load("out.npz")["s"], X + B)
    assert_close(np.load("out.npz")["y"], (X + B).clip(0))


def test_run_names_wrong_inputs():
    np.save("x.npy", X)
    assert "'b'" in cli("run", "m.onnxtxt", "-i", "x=x.npy", status=1).stderr
    assert "'z'" in cli("run", "m.onnxtxt", "-i", "in.npz", "-i", "z=x.npy", status=1).stderr
    assert "twice" in cli("run", "m.onnxtxt", "-i", "in.npz", "-i", "x=x.npy", status=1).stderr
    assert "no name" in cli("run", "m.onnxtxt", "-i", "x.npy", status=1).stderr


def test_grad_and_convert():
    cli("convert", "m.onnxtxt", "-o", "m.onnx")
    onnx.checker.check_model("m.onnx")
    cli("grad", "m.onnx", "--of", "y", "--wrt", "x,b", "-o", "g.onnx")
    assert Path("g.onnx").read_bytes() == tenon.grad("m.onnx", ["y"], ["x", "b"])
    dy = random(2, 2)
    np.save("dy.npy", dy)
    cli("run", "g.onnx", "-i", "in.npz", "-i", "y.grad=dy.npy", "-o", "out.npz")
    assert_close(np.load("out.npz")["b.grad"], (dy * (X + B > 0)).sum(axis=0))


def test_inspect():
    report = json.loads(cli("inspect", "m.onnxtxt", "--json").stdout)
    assert report["inputs"][0] == {"name": "x", "type": "float32", "shape": ["N", 2]}
    assert [(node["op"], node["pack"], node["device"]) for node in report["nodes"]] == [
        ("Add", "math", "cpu"),
        ("Relu", "math", "cpu"),
    ]
    assert "float32[N, 2]" in cli("inspect", "m.onnxtxt").stdout


def test_inspect_lists_all_missing_ops():
    Path("m.onnxtxt").write_text(TEXT.replace("Add", "Twirl").replace("Relu", "Sparkle"))
    done = cli("inspect", "m.onnxtxt", "--json", status=1)
    assert json.loads(done.stdout)["missing"] == ["Sparkle", "Twirl"]
    assert "Sparkle" in done.stderr and "Twirl" in done.stderr


def test_inspect_says_what_trains(project):
    report = json.loads(cli(*project.arguments("inspect", "--json", "train.freeze=b")).stdout)
    assert {value["name"]: value["trains"] for value in report["initializers"]} == {"w": True, "b": False}
    assert all(value["reason"] for value in report["initializers"])
    assert "2 weights train, with 18 elements" in cli("inspect", project.folder / "model.onnx").stdout


def test_names_stay_text():
    model = parse(TEXT)
    name = model.graph.node[0].name = 'a"]; evil [label="\\N\n'
    onnx.save(model, "m.onnx")
    assert json.loads(cli("inspect", "m.onnx", "--json").stdout)["nodes"][0]["name"] == name
    assert r'label="Add\na\"]; evil [label=\"\\N\n"' in cli("inspect", "m.onnx", "--dot").stdout


def test_packs_shows_a_refused_one():
    Path("broken.so").write_text("no library")
    report = json.loads(cli("packs", "--plugins", ".", "--json").stdout)
    assert [Path(pack["file"]).name for pack in report["packs"] if pack["refused"]] == ["broken.so"]
    assert any(pack["name"] == "math" and "Add" in pack["ops"] for pack in report["packs"])
    assert "cpu" in report["devices"]
    assert "broken.so" in cli("packs", "--plugins", ".").stdout


def test_ops():
    newest = json.loads(cli("ops", "LeakyRelu", "--json").stdout)[0]
    assert [value["name"] for value in newest["inputs"] + newest["attributes"]] == ["X", "alpha"]
    assert "float = 0.01" in cli("ops", "LeakyRelu").stdout
    assert "'LeakyRelu'" in cli("ops", "LeakyRleu", status=1).stderr


def test_the_operators_page_is_current():
    # The CUDA pack is built only where its toolkit is.
    texts = (ROOT / "docs/operators.md").read_text(), cli("ops", "--markdown").stdout
    page, current = (text.replace("cuda, ", "").replace(", cuda", "") for text in texts)
    assert current == page, "run: build/bin/tenon ops --markdown > docs/operators.md"


def test_test():
    x, words = np.float32([1, 2]), np.array(["a", "é"], object)
    for name, graph, inputs, output in [
        ("test_add", "(float[2] x) => (float[2] sum) { sum = Add(x, x) }", [x], 2 * x),
        ("test_insert", "(seq(float) s, float[2] x) => (seq(float) y) { y = SequenceInsert(s, x) }", [[x], x], [x, x]),
        ("test_strings", "(string[2] x) => (string[2] y) { y = StringConcat(x, x) }", [words], words + words),
    ]:
        data = Path("cases", name, "test_data_set_0")
        data.mkdir(parents=True)
        onnx.save(parse(f"g {graph}"), data.parent / "model.onnx")
        for stem, value in {"output_0": output, **{f"input_{i}": x for i, x in enumerate(inputs)}}.items():
            convert = onnx.numpy_helper.from_list if isinstance(value, list) else onnx.numpy_helper.from_array
            (data / f"{stem}.pb").write_bytes(convert(value).SerializeToString())
    assert "3 passed, 0 failed" in cli("test", "cases").stdout
    shutil.copy("cases/test_add/test_data_set_0/input_0.pb", "cases/test_add/test_data_set_0/output_0.pb")
    assert "FAIL cases/test_add: test_data_set_0: 'sum' is" in cli("test", "cases/test_add", status=1).stdout


def test_bench(project):
    def bench(*arguments):
        report = json.loads(cli("bench", *arguments, "--seconds", 0.01, "--json").stdout)
        assert 0 < report["min_ms"] <= report["median_ms"] <= report["p90_ms"] and report["peak_memory_mib"] > 1
        return report["measured"], report["inputs"]

    assert bench("m.onnxtxt") == ("latency", {"x": [1, 2], "b": [2]})
    assert bench("m.onnxtxt", "--shape", "x=7,2") == ("latency", {"x": [7, 2], "b": [2]})
    assert bench(project.file) == ("step time", {"x": [4, 5], "label": [4]})


def test_bench_times_each_op_and_writes_a_trace(project, tmp_path):
    trace = tmp_path / "trace.json"
    report = json.loads(cli("bench", project.file, "--seconds", 0.01, "--json", "--profile", trace).stdout)
    calls = {row["op"]: row["calls"] for row in report["ops"]}
    assert calls["ai.tenon.SGDUpdate"] == 2 and sum(row["share"] for row in report["ops"]) == pytest.approx(1)
    events = json.loads(trace.read_text())["traceEvents"]
    assert {event["name"] for event in events} == set(calls) and len(events) % sum(calls.values()) == 0
    assert all(a["ts"] + a["dur"] <= b["ts"] + 1e-3 for a, b in zip(events, events[1:], strict=False))
