"""However the work is shared out, the numbers are those of one replica."""

import json
import sys

import numpy as np
import onnx
import pytest
from onnx import helper

from support import assert_close, cli, random
from support.command import BUILD, TENON
from support.mpi import mpirun
from support.training import Project, cut, reference, reference_sgd, weights_of, with_weights

# `h` skips a stage, `tied` is read by two, and `gain` is a frozen weight.
DEEP = """g (float[N, 5] x) => (float[N, 3] y) {
    a = Gemm(x, w0, b0)
    h = Tanh(a)
    c = MatMul(h, tied)
    d = MatMul(c, w1)
    e = Mul(d, gain)
    f = Tanh(e)
    sum = Add(f, h)
    k = MatMul(sum, tied)
    y = Gemm(k, w2, b2)
}"""
DEEP_SHAPES = {"w0": [5, 7], "b0": [7], "tied": [7, 7], "w1": [7, 7], "gain": [7], "w2": [7, 3], "b2": [3]}
TWO_STAGES = "train.pipeline={stages: {w0: 0, w1: 1}, micro_batches: 3}"
THREE_STAGES = "train.pipeline={stages: {w0: 0, w1: 1, k: 2}}"
SHARDED = "train.shard_optimizer=true"
HARD = [
    "data.batch_size=7",  # an epoch ends with one sample
    "data.shuffle=true",
    "train.optimizer={type: adamw, lr: 0.02}",
    "train.accumulate=3",
    "train.clip_grad_norm=0.2",
    "train.freeze=gain",
    "train.epochs=4",
]


@pytest.fixture
def deep(project):
    weights = {name: random(*shape) / 2 for name, shape in DEEP_SHAPES.items()}
    onnx.save(with_weights(DEEP, **weights), project.folder / "model.onnx")
    return project


def results(project):
    return {key: project.logged(key) for key in ("loss", "val_loss", "val_accuracy")} | weights_of(
        project.output / "model.onnx"
    )


def assert_same(got, expected):
    assert got.keys() == expected.keys()
    for name in expected:
        assert_close(np.array(got[name]), np.array(expected[name]), 1e-4, name)


def assert_as_one_replica(project, common, *shared):
    project.train(*common)
    expected = results(project)
    project.train(*common, *shared)
    assert_same(results(project), expected)


def test_against_numpy_with_a_replica_that_gets_no_samples(project):
    project.train("replicas=3")
    losses, weights = reference_sgd(project.weights, [[batch] for batch in cut(project.samples, 4)], [0.1] * 6)
    loss, accuracy, _ = reference(weights, **project.validation)
    assert_same(results(project), {"loss": losses, "val_loss": [loss], "val_accuracy": [accuracy]} | weights)
    evaluated = json.loads(cli(*project.arguments("eval", "replicas=2", "--json")).stdout)
    assert evaluated == pytest.approx({"val_loss": loss, "val_accuracy": accuracy}, 1e-5)


@pytest.mark.parametrize(
    "shared",
    [
        ["replicas=2"],
        ["replicas=3", SHARDED],
        ["replicas=3", THREE_STAGES],
        ["replicas=4", TWO_STAGES, SHARDED],
    ],
    ids=["plain", "sharded", "pipeline", "all"],
)
def test_accumulated_and_clipped(deep, shared):
    assert_as_one_replica(deep, HARD, *shared)


def test_lamb_takes_the_norms_of_whole_weights(deep):
    assert_as_one_replica(deep, ["train.optimizer={type: lamb, lr: 0.02}"], "replicas=2", SHARDED)


@pytest.mark.parametrize("shared", [[], [TWO_STAGES]], ids=["plain", "pipeline"])
@pytest.mark.parametrize("key", ["reduction=sum", "ignore_index=1", "weight=[1, 5, 0.2]"])
def test_losses_combine_exactly(deep, key, shared):
    assert_as_one_replica(deep, [f"train.loss.{key}", "data.batch_size=11"], "replicas=2", *shared)


def test_a_loss_in_the_model_counts_as_a_mean(project):
    text = """g (float[N, 5] x, int64[N] label) => (float loss) {
        y = Gemm(x, w, b)
        loss = SoftmaxCrossEntropyLoss(y, label)
    }"""
    onnx.save(with_weights(text, **project.weights), project.folder / "model.onnx")
    assert_as_one_replica(project, ["train.loss={output: loss}", "train.metrics=null"], "replicas=3")


@pytest.mark.parametrize("shared", [[], [SHARDED]], ids=["plain", "sharded"])
def test_buckets_that_travel_during_the_backward_pass(project, shared):
    text = """g (float[N, 5] x) => (float[N, 3] y) {
        a = MatMul(x, w0)
        b = MatMul(a, w1)
        c = MatMul(b, w2)
        y = MatMul(c, w3)
    }"""
    width = 1101  # so w1 and w2 each fill a bucket
    shapes = {"w0": (5, width), "w1": (width, width), "w2": (width, width), "w3": (width, 3)}
    weights = {name: random(*shape) / shape[0] ** 0.5 for name, shape in shapes.items()}
    onnx.save(with_weights(text, **weights), project.folder / "model.onnx")
    assert_as_one_replica(project, ["train.optimizer.lr=0.001", "train.accumulate=2"], "replicas=2", *shared)


@pytest.mark.parametrize("annotation", ["__pipeline_stage", "__ipu_number"])
def test_annotations_make_stages(deep, annotation):
    model = onnx.load(deep.folder / "model.onnx")
    for i, node in enumerate(model.graph.node):
        node.attribute.append(helper.make_attribute(annotation, 2 if i < 4 else 5))
    onnx.save(model, deep.folder / "model.onnx")
    assert "has 2 stages, which does not divide the 3 replicas" in deep.train("replicas=3", status=1).stderr
    assert_as_one_replica(deep, [], "replicas=2")


def test_a_checkpoint_resumes_in_any_layout(deep):
    deep.train(*HARD, "train.steps=8")
    expected = results(deep)
    deep.train(*HARD, "train.steps=2", "replicas=3", SHARDED)
    deep.train(*HARD, "train.steps=4", "replicas=4", TWO_STAGES, SHARDED, "--resume")
    deep.train(*HARD, "train.steps=6", "--resume")
    assert "resuming after step 6" in deep.train(*HARD, "train.steps=8", "replicas=2", "--resume").stderr
    assert_same(results(deep), expected)


@pytest.mark.parametrize("shared", [[], ["train.pipeline={stages: {n: 0, w: 1}}"]], ids=["plain", "pipeline"])
def test_validation_uses_the_running_statistics_that_are_saved(project, shared):
    text = """g (float[N, 5] x) => (float[N, 3] y) {
        n, new_mean, new_var = BatchNormalization<training_mode = 1>(x, scale, bias, mean, var)
        y = Gemm(n, w, b)
    }"""
    ones = np.ones(5, np.float32)
    model = with_weights(text, **project.weights, scale=ones, bias=0 * ones, mean=0 * ones, var=ones)
    onnx.save(model, project.folder / "model.onnx")
    project.train("replicas=2", "data.batch_size=11", *shared)
    saved = weights_of(project.output / "model.onnx")
    x = (project.validation["x"] - saved["mean"]) / np.sqrt(saved["var"] + 1e-5) * saved["scale"] + saved["bias"]
    assert np.all(saved["mean"] != 0)
    assert project.logged("val_loss") == pytest.approx([reference(saved, x, project.validation["label"])[0]], 1e-5)


@pytest.mark.parametrize(("kind", "groups"), [(1, [0, 0, 1, 1]), (2, [0, 1, 0, 1]), (3, [0, 1, 2, 3])])
def test_weights_that_differ_between_groups(project, kind, groups):
    """With a sample for each replica, it is one model that picks w by the sample's place in the batch."""
    weights = project.weights | {"w": random(max(groups) + 1, 5, 3)}
    picking = f"""g (float[N, 5] x) => (float[N, 3] y) <int64[4] groups = {{{str(groups)[1:-1]}}}> {{
        picked = Gather(w, groups)
        product = Einsum<equation = "ni,nio->no">(x, picked)
        y = Add(product, b)
    }}"""
    common = ["data.drop_last=true", "data.validation=null", "train.optimizer.momentum=0.9", "train.clip_grad_norm=0.3"]
    onnx.save(with_weights(picking, **weights), project.folder / "model.onnx")
    project.train(*common, "train.steps=6")
    expected = results(project)
    del expected["groups"]

    model = with_weights("g (float[N, 5] x) => (float[N, 3] y) { y = Gemm(x, w, b) }", **weights)
    helper.set_model_props(model, {"__comm_group_type/w": str(kind), "__comm_group_size/w": "2"})
    onnx.save(model, project.folder / "model.onnx")
    project.train(*common, "train.steps=3", "replicas=4", SHARDED)
    project.train(*common, "train.steps=6", "replicas=4", "--resume")
    assert_same(results(project), expected)

    refused = cli("grad", "model.onnx", "--of=y", "--wrt=w", "-o", "grad.onnx", status=1, cwd=project.folder)
    assert "'w' may differ between groups" in refused.stderr

    np.save(project.folder / "x.npy", project.samples["x"])
    mpirun(4, TENON, "run", "out/model.onnx", "-i", "x=x.npy", "-o", "y{rank}.npy", cwd=project.folder)
    for rank, group in enumerate(groups):
        y = project.samples["x"] @ expected["w"][group] + expected["b"]
        assert_close(np.load(project.folder / f"y{rank}.npy"), y, 1e-4)


def test_python_under_mpirun(project):
    script = f"""
import sys
sys.path.insert(0, {str(BUILD / "python")!r})
import numpy as np, tenon
trainer = tenon.TrainingSession("session.yaml", replicas=2, shard_optimizer=True)
batch = dict(np.load("train.npz"))
gradient = trainer.gradients(batch)["w"]
np.savez(f"result{{trainer.rank}}.npz", gradient=gradient, loss=trainer.step(batch), **trainer.weights())
"""
    mpirun(2, sys.executable, "-c", script, cwd=project.folder)
    losses, weights = reference_sgd(project.weights, [[project.samples]], [0.1])
    expected = {"gradient": reference(project.weights, **project.samples)[2]["w"], "loss": losses[0]} | weights
    for rank in range(2):
        assert_same(dict(np.load(project.folder / f"result{rank}.npz")), expected)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (["train.pipeline={stages: {nothing: 0}}"], "the pattern 'nothing' matches no node"),
        (["train.pipeline=true"], "needs at least two stages"),
        (["train.pipeline={micro_batches: 0}"], "expected at least 1"),
        (["train.pipeline={stages: {w0: 1, w1: 0}}", "replicas=2"], "reads 'c' from a later stage"),
        (["replicas=1000000"], "too many for this host"),
    ],
)
def test_refusals(deep, settings, words):
    assert words in deep.train(*settings, status=1).stderr


def test_a_fixed_batch_size_is_that_of_a_replica(tmp_path):
    project = Project(tmp_path, "g (float[2, 5] x) => (float[2, 3] y) { y = Gemm(x, w, b) }")
    common = ["replicas=2", "data.validation=null", "data.drop_last=true"]
    project.train(*common)
    losses, _ = reference_sgd(project.weights, [[batch] for batch in cut(project.samples, 4)[:5]], [0.1] * 5)
    assert project.logged("loss") == pytest.approx(losses, 1e-5)
    assert "on 3 samples at a time" in project.train(*common, "data.batch_size=6", status=1).stderr
