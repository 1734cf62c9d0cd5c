"""The runtimes compared. Run as a program, this serves one of them on one case to `compare`."""

import contextlib
import importlib.util
import itertools
import os
import pickle
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from case import Arrays, Case

# What is timed, and the input sets in the form that it takes.
Runner = tuple[Callable[[Any], Sequence[Any]], Sequence[Any]]

_MODES = contextlib.ExitStack()  # entered once and never left, so that no call pays for them


def _onnxruntime(case: Case, sets: list[Arrays], threads: int) -> Runner:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    session = onnxruntime.InferenceSession(case.standard_model, options, providers=["CPUExecutionProvider"])
    return lambda inputs: session.run(case.outputs, inputs), sets


def _openvino(case: Case, sets: list[Arrays], threads: int) -> Runner:
    import openvino

    # Without the precision hint, a processor that has bf16 would use it.
    settings = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads}
    request = openvino.Core().compile_model(str(case.standard_model), "CPU", settings).create_infer_request()
    return lambda inputs: request.infer(inputs, share_inputs=True, share_outputs=True).to_tuple(), sets


def _torch(case: Case, sets: list[Arrays], threads: int, compiled: bool = False) -> Runner:
    import torch
    from pytorch import make_step, tune
    from workloads import WORKLOADS

    torch.set_flush_denormal(True)
    torch.set_num_threads(threads)
    workload = WORKLOADS[case.name]
    step = make_step(workload, tune(workload.build()), compiled)
    tensors = [{name: torch.from_numpy(array) for name, array in inputs.items()} for inputs in sets]
    if not (case.loss or case.wrt):
        _MODES.enter_context(torch.no_grad() if compiled else torch.inference_mode())
    return step, tensors


def _torch_compile(case: Case, sets: list[Arrays], threads: int) -> Runner:
    os.environ["TORCHINDUCTOR_FREEZING"] = "1"  # for inference, folds and prepacks the weights
    return _torch(case, sets, threads, compiled=True)


def _tenon(case: Case, sets: list[Arrays], threads: int) -> Runner:
    import tenon

    model: str | bytes = str(case.model)
    if case.loss:
        trainer = tenon.TrainingSession(model, threads=threads, loss=case.loss, optimizer=case.optimizer)
        return lambda batch: [trainer.step(batch)], sets
    if case.wrt:
        model = tenon.grad(model, of=case.outputs, wrt=[case.wrt])
        sets = [inputs | {f"{case.outputs[0]}.grad": np.ones((), np.float32)} for inputs in sets]
    session = tenon.InferenceSession(model, threads=threads)
    return lambda inputs: session.run(None, inputs), sets


CONTENDERS: dict[str, Callable[[Case, list[Arrays], int], Runner]] = {
    "onnxruntime": _onnxruntime,
    "openvino": _openvino,
    "torch": _torch,
    "torch.compile": _torch_compile,
    "tenon": _tenon,
}
INFERENCE_ONLY = {"onnxruntime", "openvino"}


def installed(contender: str) -> bool:
    """Also finds Tenon in the build folder of the checkout that is the working directory."""
    built = str(Path("build/python").resolve())
    if contender == "tenon" and built not in sys.path:
        sys.path.append(built)
    spec = importlib.util.find_spec(contender.partition(".")[0])
    return spec is not None and spec.origin is not None


def serve(contender: str, case: Case, threads: int) -> None:
    """Sends the checked results; then, for each duration read, the median seconds per call over that time."""
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a runtime prints stays out of the replies

    def reply(value: Any) -> None:
        pickle.dump(value, replies, protocol=5)
        replies.flush()

    installed(contender)
    run, sets = CONTENDERS[contender](case, [case.inputs(index) for index in range(case.sets)], threads)
    for index in case.checked:
        reply([np.asarray(output) for output in run(sets[index])])

    rotation = itertools.cycle(sets)
    for line in sys.stdin:
        samples: list[float] = []
        deadline = time.perf_counter() + float(line)
        while not samples or time.perf_counter() < deadline:
            group = list(itertools.islice(rotation, case.calls_per_sample))
            start = time.perf_counter()
            for inputs in group:
                run(inputs)
            samples.append(time.perf_counter() - start)
        reply(statistics.median(samples) / case.calls_per_sample)


if __name__ == "__main__":
    serve(sys.argv[1], Case.load(Path(sys.argv[2])), int(sys.argv[3]))
