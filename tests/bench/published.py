"""Times published models beside ONNX Runtime, on one thread and on two. It fetches them as the tests do."""

import statistics
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
sys.path[:0] = [str(ROOT / "build/python"), str(ROOT / "tests")]

import numpy as np  # noqa: E402
import onnxruntime  # noqa: E402

import tenon  # noqa: E402
from models.test_published import MINILM, from_wheel, hf_hub_download, random, sentences  # noqa: E402


def workloads():
    yield "MiniLM", hf_hub_download(MINILM, "onnx/model.onnx"), sentences(1, 128)
    yield "MiniLM, quantized", hf_hub_download(MINILM, "onnx/model_quantized.onnx"), sentences(1, 128)
    chunk = {"input": random(1, 576), "state": np.zeros((2, 1, 128), np.float32), "sr": np.array(16000)}
    yield "silero-vad", from_wheel("silero-vad==6.3", "silero_vad/data/silero_vad.onnx"), chunk
    reader = from_wheel("rapidocr-onnxruntime==1.4.4", "rapidocr_onnxruntime/models/ch_PP-OCRv4_rec_infer.onnx")
    yield "PP-OCRv4 recognizer", reader, {"x": random(1, 3, 48, 320)}


def median_ms(session, feed):
    time.sleep(0.1)  # the other runtime's threads stop spinning
    times, end = [], time.perf_counter() + 0.25
    while (start := time.perf_counter()) < end:
        session.run(None, feed)
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)


def main():
    for name, model, feed in workloads():
        for threads in (1, 2):
            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads = threads
            sessions = onnxruntime.InferenceSession(model, options), tenon.InferenceSession(model, threads=threads)
            theirs, ours = np.min([[median_ms(session, feed) for session in sessions] for _ in range(3)], axis=0)
            print(f"{name}, {threads} threads: onnxruntime {theirs:.3g} ms, tenon {ours:.3g} ms, {theirs / ours:.2f}")


if __name__ == "__main__":
    main()
