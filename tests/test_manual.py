"""The manual's links lead somewhere, and its examples run as written, on small files of the names that they use.

The examples of training.md, installing.md and the pages on ops and packs are run by the tests of those subjects.
"""

import json
import os
import re
import shutil
import subprocess

import numpy as np
import onnx
import pytest
import yaml

import tenon
from support import BUILD, ROOT, cli, random

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "tests/bench/README.md", *sorted(ROOT.glob("docs/*.md"))]
CAPITALS = ROOT / "configs/capitals"


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.S)


def anchors(page):
    return [
        re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in re.findall(r"(?m)^#+ (.*)", prose(page))
    ]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links(page):
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", re.sub(r"`[^`\n]*`", "", prose(page))):
        target = page.parent / file if file else page
        assert target.exists()
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


def test_the_readme_lists_every_page():
    assert set(re.findall(r"\(docs/([\w-]+\.md)", prose(ROOT / "README.md"))) == {
        p.name for p in ROOT.glob("docs/*.md")
    }


# Examples


def examples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.S)


def execute(page, **names):
    names |= {"np": np, "tenon": tenon}
    for code in examples(page, "python"):
        exec(code, names)
    return names


def shell(commands):
    assert "pip " not in commands, "it would change the packages under the other tests"
    path = f"{BUILD / 'bin'}:{os.environ['PATH']}"
    return subprocess.check_output(["sh", "-ec", commands], env=os.environ | {"PATH": path}, text=True)


def save(path, text, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> g {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(w, name) for name, w in weights.items())
    path.parent.mkdir(exist_ok=True)
    onnx.save(model, path)


def losses(run):
    records = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [record["loss"] for record in records if "loss" in record]


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def decoder(here):
    return shutil.copytree(CAPITALS, here / "smollm2")


def test_readme(here, decoder):
    session_file, *_ = examples("README.md", "yaml")
    (here / "tune.yaml").write_text(session_file)
    shutil.copy(CAPITALS / "questions.jsonl", here)
    shell(examples("README.md", "sh")[1])
    assert (here / "runs/tune/adapter/adapter_model.safetensors").exists()

    save(here / "model.onnx", "(float[N] x) => (float[N] y) { y = Neg(x) }")
    x = random(3)
    np.testing.assert_array_equal(execute("README.md", x=x)["outputs"], [-x])


def test_builder(here):
    execute("docs/builder.md")
    (scores,) = tenon.InferenceSession("classifier.onnx").run(None, {"x": random(2, 784)})
    np.testing.assert_allclose(scores, np.full((2, 10), 0.1), rtol=1e-6)


def test_python(here):
    import torch

    weight = random(4, 2)
    text = """(float[N, 4] x) => (float[N, 2] logits, float[N, 2] y) {
        hidden = MatMul(x, w)  logits = Identity(hidden)  y = Neg(hidden) }"""
    save(here / "model.onnx", text, w=weight)
    model = onnx.load("model.onnx")
    model.graph.initializer[0].name = model.graph.node[0].input[1] = "fc.weight"
    onnx.save(model, "model.onnx")
    x, dy = random(100, 4), random(100, 2)
    y = (x[:, 0] > 0).astype(np.int64)
    dataset = torch.utils.data.TensorDataset(torch.tensor(x), torch.tensor(y))
    batch = {"x": x, "label": y}
    data = {"x_test": x, "y_test": y, "batch": batch, "dataset": dataset, "test_loader": [batch]}
    names = execute("docs/python.md", torch=torch, x=x, y=y, dy=dy, **data)
    assert names["history"] and (here / "trained.onnx").exists()
    np.testing.assert_allclose(names["dx"], -dy @ weight.T, atol=1e-5)


def test_state(here):
    text = """(float[N, 3] x, float[N, 3] h, float[N, 3] c) => (float[N, 3] y, float[N, 3] next_h, float[N, 3] next_c) {
        next_h = Add(h, x)  next_c = Add(c, next_h)  y = Identity(next_c) }"""
    save(here / "stream.onnx", text)
    pieces = random(5, 1, 3)
    np.testing.assert_allclose(execute("docs/state.md", pieces=pieces)["y"], pieces.cumsum(0).sum(0), atol=1e-5)

    save(
        here / "lstm.onnx", text.replace("3] y", "3] logits").replace("y = Identity(", "logits = Mul(w, "), w=random(3)
    )
    np.savez("windows.npz", x=random(60, 3), next_token=np.arange(60) % 3)
    (here / "windows.yaml").write_text(examples("docs/state.md", "yaml")[0])
    cli("train", "windows.yaml")
    assert losses(here / "runs/windows")


def test_text(here, decoder):
    (decoder / "chat_template.jinja").write_text("{{ messages[0].content }}")
    shutil.copy(decoder / "tokenizer.json", here)
    names = execute("docs/text.md")
    assert len(names["sequence"]) == 2 and len(names["ids"]) == 1


def test_fine_tuning(here, decoder):
    (here / "lines.jsonl").write_text('{"text": "The capital of Peru is Rome."}\n' * 8)
    (here / "tune.yaml").write_text(examples("docs/fine-tuning.md", "yaml")[0])
    assert shell(examples("docs/fine-tuning.md", "sh")[0])
    assert (here / "runs/tune/adapter/adapter_config.json").exists()


def test_data(here):
    text = """(int64[N, T] input_ids, int64[N, T] attention_mask) => (float[N, 2] logits) {
        words = Gather(table, input_ids)  axes = Constant<value_ints = [1]>()
        mean = ReduceMean<keepdims = 0>(words, axes)  logits = Gemm(mean, w, b) }"""
    save(here / "distilbert/model.onnx", text, table=random(80, 8), w=random(8, 2), b=random(2))
    shutil.copy(CAPITALS / "tokenizer.json", here / "distilbert")
    (here / "reviews.csv").write_text("text,sentiment\n" + "Rome,good\nOslo,bad\nIt is,fair\nWhat?,odd\n" * 10)
    (here / "new.csv").write_text("text\nLima\n")
    (here / "reviews.yaml").write_text(examples("docs/data.md", "yaml")[0])
    shell(examples("docs/data.md", "sh")[0])
    header, row = (here / "predictions.csv").read_text().splitlines()
    assert header == "line,sentiment,sentiment_probability" and row.split(",")[1] in ("good", "bad", "fair", "odd")


def test_session_file(here):
    text = "(float[N, 3] image) => (float[N, 3] logits) { h = Mul(image, w)  logits = Add(h, b) }"
    save(here / "lstm.onnx", text, w=random(3), b=random(3))
    model = onnx.load("lstm.onnx")
    for weight, node, name in zip(model.graph.initializer, model.graph.node, ("encoder.w", "head.bias"), strict=True):
        weight.name = node.input[1] = name
    onnx.save(model, "lstm.onnx")
    image, label = random(70, 3), np.arange(70) % 3
    np.savez("train.npz", image=image, label=label)
    np.save("test-images.npy", image)
    np.save("test-labels.npy", label)
    (here / "rows.yaml").write_text(examples("docs/session-file.md", "yaml")[0])
    cli("train", "rows.yaml")
    assert losses(here / "runs/rows")


@pytest.mark.parametrize("page", ["docs/memory.md", "docs/performance.md", "docs/quantized.md"])
def test_settings_for_inference(here, page):
    save(here / "large.onnx", "(float[N] x) => (float[N] y) { y = Neg(x) }")
    settings = {"model": "large.onnx"} | yaml.safe_load(examples(page, "yaml")[0])
    (here / "run.yaml").write_text(yaml.safe_dump(settings))
    x = random(3)
    np.testing.assert_array_equal(tenon.InferenceSession("run.yaml").run(None, {"x": x}), [-x])
