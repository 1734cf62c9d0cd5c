"""Times tree ensembles, other exports of scikit-learn, small integers and transforms beside ONNX Runtime.

Both run on one thread, in turns, and the time is the least that a round's calls took of the processor.
"""

import sys
import time
import warnings
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from skl2onnx import to_onnx
from sklearn import datasets, ensemble, linear_model, svm

sys.path.append(str(Path(__file__).resolve().parents[2] / "build/python"))
import tenon  # noqa: E402

ROUNDS, ROUND_SECONDS = 5, 0.03


def estimators():
    x, y = datasets.make_classification(4000, 30, n_informative=15, n_classes=3, random_state=0)
    x = x.astype(np.float32)
    for name, estimator, target in [
        ("random forest, 100 trees", ensemble.RandomForestClassifier(100, random_state=0), y),
        ("boosting, 100 trees of depth 3", ensemble.GradientBoostingRegressor(max_features=5), y),
        ("boosting, 100 trees of depth 8", ensemble.GradientBoostingClassifier(max_depth=8, max_features=5), y > 0),
        ("logistic regression", linear_model.LogisticRegression(), y),
        ("SVM", svm.SVC(), y),
    ]:
        estimator.fit(x[:2000], target[:2000].astype(int))
        model = to_onnx(estimator, x[:1], options={"zipmap": False} if hasattr(estimator, "classes_") else None)
        yield f"{name}, 1 row", model, [{"X": row[None]} for row in x[2000:]]
        yield f"{name}, 2,000 rows", model, [{"X": x[2000:]}]


def single_ops():
    generator = np.random.default_rng(0)
    pixels = generator.integers(1, 256, (2, 1024, 3072), np.uint8)
    for op in ("Add", "Max", "Div"):
        yield f"{op} of 3M uint8", f"(uint8[M, N] a, uint8[M, N] b) => (uint8[M, N] y) {{ y = {op}(a, b) }}", pixels
    yield "ReduceMax of 3M uint8", "(uint8[M, N] a) => (uint8[1, 1] y) { y = ReduceMax(a) }", pixels[:1]
    for length in (400, 512, 997):
        frames = generator.standard_normal((1, 300, length, 1), np.float32)
        graph = "(float[M, N, 1] a) => (float[M, K, 2] y) { y = DFT <onesided = 1> (a) }"
        yield f"DFT of 300 x {length}", graph, frames


def workloads():
    yield from estimators()
    for name, graph, inputs in single_ops():
        model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> g {graph}')
        yield name, model, [dict(zip("ab", inputs, strict=False))]


def seconds_per_call(session, feeds):
    start, calls = time.thread_time(), 0
    while time.thread_time() - start < ROUND_SECONDS:
        for feed in feeds:
            session.run(None, feed)
        calls += len(feeds)
    return (time.thread_time() - start) / calls


def main():
    warnings.simplefilter("ignore")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    print("| workload | Tenon, us | ONNX Runtime, us | ratio |\n| --- | --- | --- | --- |")
    for name, model, feeds in workloads():
        ours = tenon.InferenceSession(model, threads=1)
        peer = onnxruntime.InferenceSession(model.SerializeToString(), options)
        expected = peer.run(None, feeds[0])[-1]
        np.testing.assert_allclose(ours.run(None, feeds[0])[-1], expected, 0, 1e-3 * np.abs(expected).max())
        rounds = [[seconds_per_call(session, feeds) for session in (ours, peer)] for _ in range(ROUNDS)]
        own, other = 1e6 * np.min(rounds, 0)
        print(f"| {name} | {own:.1f} | {other:.1f} | {other / own:.2f} |", flush=True)


if __name__ == "__main__":
    main()
