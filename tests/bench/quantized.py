"""Times MatMulNBits beside ONNX Runtime, on one thread and in processor time.

PYTHONPATH=build/python python tests/bench/quantized.py
"""

import time

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

import tenon

SIZE, BLOCK = 2048, 32
ROUNDS = 20
# One row gets so many matrices that they do not stay in the cache.
MATRICES = {1: 40, 8: 1, 256: 1}


def products(rows: int, accuracy_level: int) -> bytes:
    generator = np.random.default_rng(0)
    attributes = {"K": SIZE, "N": SIZE, "block_size": BLOCK, "accuracy_level": accuracy_level}
    graph = helper.make_graph([], "products", [helper.make_tensor_value_info("x", TensorProto.FLOAT, [rows, SIZE])], [])
    for i in range(MATRICES[rows]):
        codes = generator.integers(0, 256, (SIZE, SIZE // BLOCK, BLOCK // 2), np.uint8)
        scales = generator.random((SIZE, SIZE // BLOCK), np.float32)
        graph.initializer.extend([numpy_helper.from_array(codes, f"b{i}"), numpy_helper.from_array(scales, f"s{i}")])
        inputs = ["x", f"b{i}", f"s{i}"]
        graph.node.append(
            helper.make_node("MatMulNBits", inputs, [f"y{i}"], None, None, "com.microsoft", None, **attributes)
        )
        graph.output.append(helper.make_tensor_value_info(f"y{i}", TensorProto.FLOAT, None))
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    return bytes(helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString())


def main() -> None:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    for accuracy_level in (0, 4):
        for rows, matrices in MATRICES.items():
            model = products(rows, accuracy_level)
            sessions = onnxruntime.InferenceSession(model, options), tenon.InferenceSession(model, threads=1)
            feed = {"x": np.random.default_rng(0).standard_normal((rows, SIZE), np.float32)}
            best = [np.inf, np.inf]
            for side in [0, 0, 1, 1] * ROUNDS:
                start = time.thread_time()
                sessions[side].run(None, feed)
                best[side] = min(best[side], time.thread_time() - start)
            rate = matrices * SIZE * SIZE / best[1] / 1e9
            print(
                f"accuracy_level {accuracy_level}, {rows:3} rows: {rate * rows:4.0f} G products/s, "
                f"{rate * (1 / 2 + 4 / BLOCK):4.1f} GB/s of weights, {best[0] / best[1]:.2f} times ONNX Runtime"
            )


if __name__ == "__main__":
    main()
