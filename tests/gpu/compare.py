"""Times the benchmark's training steps on a device beside PyTorch, after checking that their losses agree.

On both sides a step starts with its batch on the host, and ends with its loss there. Both compute in float32.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from prepare import prepare
from pytorch import make_step, tune
from workloads import WORKLOADS, Workload

import tenon

WARM_UP_STEPS = 5
TIMED_STEPS = 50
# PyTorch's CTC reads these on the host.
HOST_INPUTS = ("input_lengths", "target_lengths")


def milliseconds(step: Callable[[Any], Any], batches: Sequence[Any]) -> float:
    times = []
    for i in range(WARM_UP_STEPS + TIMED_STEPS):
        start = time.perf_counter()
        step(batches[i % len(batches)])
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times[WARM_UP_STEPS:])


def compare(workload: Workload, device: str, torch_device: str) -> tuple[float, float]:
    case = prepare(workload)
    batches = [case.inputs(index) for index in range(case.sets)]
    session = tenon.TrainingSession(
        str(case.model), device=device, fallback="error", loss=case.loss, optimizer=case.optimizer
    )
    for call, index in enumerate(case.checked):
        expected = case.expected(call)["loss"]
        np.testing.assert_allclose(session.step(batches[index]), expected, workload.tolerance, err_msg=workload.name)

    train = make_step(workload, tune(workload.build()).to(torch_device))

    def torch_step(batch: dict[str, np.ndarray]) -> None:
        train(
            {
                name: torch.as_tensor(x, device="cpu" if name in HOST_INPUTS else torch_device)
                for name, x in batch.items()
            }
        )

    return milliseconds(session.step, batches), milliseconds(torch_step, batches)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prefixes", nargs="*", default=["rnn-train/", "models-train/"], help="of workloads' names")
    parser.add_argument("--device", default="cuda")
    arguments = parser.parse_args()
    torch_device = arguments.device if arguments.device.startswith("cuda") else "cpu"

    where = "the CPU" if torch_device == "cpu" else torch.cuda.get_device_name(torch_device)
    print(f"| step | Tenon on {arguments.device}, ms | PyTorch {torch.__version__} on {where}, ms | speed-up |")
    print("| --- | --- | --- | --- |")
    for workload in WORKLOADS.values():
        if workload.name.startswith(tuple(arguments.prefixes)):
            ours, theirs = compare(workload, arguments.device, torch_device)
            print(f"| {workload.name} | {ours:.3f} | {theirs:.3f} | {theirs / ours:.2f} |", flush=True)


if __name__ == "__main__":
    main()
