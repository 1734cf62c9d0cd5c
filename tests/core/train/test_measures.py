"""Lists of losses, and metrics over a whole validation set, against NumPy and scikit-learn."""

import numpy as np
import onnx
import pytest
from sklearn import metrics

import tenon
from support import assert_close, random
from support.training import CROSS_ENTROPY, LINEAR, cut, reference, samples, with_weights

SGD = {"type": "sgd", "lr": 0.1}
TERMS = [CROSS_ENTROPY, {"type": "mse", "output": "y", "target": "wanted", "factor": 0.25}]


@pytest.fixture
def weights():
    return {"w": random(5, 3), "b": random(3)}


def session(weights, text=LINEAR, **keywords):
    return tenon.TrainingSession(with_weights(text, **weights), **{"loss": CROSS_ENTROPY, "optimizer": SGD} | keywords)


def test_a_list_of_losses_is_their_weighted_sum(weights):
    batch, wanted = samples(9), random(9, 3)
    loss, _, gradients = reference(weights, **batch)
    error = batch["x"] @ weights["w"] + weights["b"] - wanted
    trainer = session(weights, loss=TERMS)
    assert trainer.step(batch | {"wanted": wanted}) == pytest.approx(loss + 0.25 * np.mean(error**2), 1e-5)
    assert_close(trainer.weights()["w"], weights["w"] - 0.1 * (gradients["w"] + 0.5 * batch["x"].T @ error / 27))


def test_each_term_counts_its_own_targets(weights):
    whole = samples(10) | {"wanted": random(10, 3)}
    whole["label"][:3] = -100
    at_once = session(weights, loss=TERMS)
    in_parts = session(weights, loss=TERMS, accumulate=3, accumulate_by="targets")
    for _ in range(2):
        assert [in_parts.step(batch) for batch in cut(whole, 4)][-1] == pytest.approx(at_once.step(whole), 1e-5)
    assert_close(in_parts.weights()["w"], at_once.weights()["w"])


def test_metrics_are_those_of_all_batches_together(weights):
    data = {"x": random(50, 5), "label": random(50, dtype=np.int64, low=0, high=3), "wanted": random(50, 3)}
    logits, labels = data["x"].astype(float) @ weights["w"] + weights["b"], data["label"]
    shares = np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)
    chosen = ["f1", "auc", "perplexity", {"type": "top_k", "k": 2}, {"type": "f1", "average": "weighted", "name": "f"}]
    chosen += [{"type": kind, "output": "y", "target": "wanted"} for kind in ("mae", "rmse")]
    assert session(weights, metrics=chosen).evaluate(data, batch_size=8) == pytest.approx(
        {
            "val_loss": metrics.log_loss(labels, shares),
            "val_f1": metrics.f1_score(labels, logits.argmax(axis=1), average="macro"),
            "val_f": metrics.f1_score(labels, logits.argmax(axis=1), average="weighted"),
            "val_auc": metrics.roc_auc_score(labels, shares, multi_class="ovr"),
            "val_perplexity": np.exp(metrics.log_loss(labels, shares)),
            "val_top_k": metrics.top_k_accuracy_score(labels, logits, k=2),
            "val_mae": metrics.mean_absolute_error(data["wanted"], logits),
            "val_rmse": np.sqrt(metrics.mean_squared_error(data["wanted"], logits)),
        },
        1e-5,
    )


def test_metrics_of_one_logit():
    weights, x, label = {"w": random(5, 1), "b": random(1)}, random(40, 5), random(40) > 0
    loss = {"type": "bce_with_logits", "output": "y", "target": "label"}
    trainer = session(weights, LINEAR.replace("[N, 3]", "[N, 1]"), loss=loss, metrics=["f1", "auc"])
    results = trainer.evaluate({"x": x, "label": label}, batch_size=7)
    logits = (x @ weights["w"] + weights["b"])[:, 0]
    assert results["val_f1"] == pytest.approx(metrics.f1_score(label, logits > 0))
    assert results["val_auc"] == pytest.approx(metrics.roc_auc_score(label, logits))


def test_a_model_with_its_own_loss_has_metrics_and_is_saved_without_labels(weights, tmp_path):
    text = """g (float[N, 5] x, int64[N] label) => (float[N, 3] y, float own) {
        y = Gemm(x, w, b)  own = SoftmaxCrossEntropyLoss(y, label) }"""
    data = samples(11)
    trainer = session(weights, text, loss={"output": "own"}, metrics=[CROSS_ENTROPY | {"type": "accuracy"}])
    loss, accuracy, _ = reference(weights, **data)
    assert trainer.evaluate(data, batch_size=4) == pytest.approx({"val_loss": loss, "val_accuracy": accuracy}, 1e-5)
    trainer.save(tmp_path / "saved.onnx")
    graph = onnx.load(tmp_path / "saved.onnx").graph
    assert [value.name for value in [*graph.input, *graph.output]] == ["x", "y"]


def test_two_metrics_need_two_names(weights):
    with pytest.raises(tenon.Error, match="the name 'top_k' is taken"):
        session(weights, metrics=[{"type": "top_k", "k": 1}, {"type": "top_k", "k": 2}])
