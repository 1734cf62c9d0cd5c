"""Checks and times the contenders on one case, each in a process of its own."""

import contextlib
import os
import pickle
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from case import Case

WARM_UP_SECONDS = 0.15
ROUND_SECONDS = 0.1
PATIENCE_SECONDS = 600
DISTURBED = 0.1  # the share of a round that a contender's threads may spend waiting for a core
ATTEMPTS = 3  # at a round that is disturbed
NOISY = 0.1
# With these, glibc keeps freed memory, as the allocators that PyTorch recommends do. Tenon gets no such help.
PEER_ENVIRONMENT = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 34)}


class Failure(Exception):
    pass


@dataclass
class Result:
    rounds_ms: list[float] = field(default_factory=list)  # each round's median
    disturbed_rounds: int = 0
    peak_mib: float = 0
    failure: str | None = None

    @property
    def ms(self) -> float:
        """Other programs only ever add time, so the best round counts."""
        return min(self.rounds_ms)

    @property
    def noisy(self) -> bool:
        spread = statistics.median(self.rounds_ms) / self.ms - 1
        return spread > NOISY or 2 * self.disturbed_rounds > len(self.rounds_ms)


class Worker:
    """Is suspended between its turns, because idle thread pools spin."""

    def __init__(self, contender: str, case: Case, threads: int) -> None:
        environment = os.environ | {
            "OMP_NUM_THREADS": str(threads),
            "MKL_NUM_THREADS": str(threads),
            "OPENBLAS_NUM_THREADS": "1",
        }
        command = [
            sys.executable,
            "-B",
            str(Path(__file__).with_name("contenders.py")),
            contender,
            str(case.folder),
            str(threads),
        ]
        self.log = tempfile.TemporaryFile()
        self.process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.log,
            env=environment | ({} if contender == "tenon" else PEER_ENVIRONMENT),
        )

    def receive(self) -> Any:
        assert self.process.stdout
        watchdog = threading.Timer(PATIENCE_SECONDS, self.process.kill)
        watchdog.start()
        try:
            return pickle.load(self.process.stdout)
        except (EOFError, pickle.UnpicklingError):
            status = self.process.wait()
            if status < 0:
                hung = watchdog.finished.is_set()
                raise Failure(f"no answer in {PATIENCE_SECONDS} s" if hung else signal.Signals(-status).name) from None
            self.log.seek(0)
            lines = self.log.read().decode(errors="replace").strip().splitlines()
            raise Failure(lines[-1][:300] if lines else f"exit status {status}") from None
        finally:
            watchdog.cancel()

    def time(self, seconds: float) -> float:
        assert self.process.stdin
        self.process.send_signal(signal.SIGCONT)
        with contextlib.suppress(BrokenPipeError):  # `receive` says why
            os.write(self.process.stdin.fileno(), f"{seconds}\n".encode())
        ms = 1e3 * self.receive()
        self.process.send_signal(signal.SIGSTOP)
        return ms

    def waited(self) -> float:
        """Seconds that the threads have been ready to run but had no core; 0 where the kernel keeps no count."""
        nanoseconds = 0
        for path in Path(f"/proc/{self.process.pid}/task").glob("*/schedstat"):
            with contextlib.suppress(OSError):
                nanoseconds += int(path.read_text().split()[1])
        return nanoseconds / 1e9

    def peak_mib(self) -> float:
        found = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{self.process.pid}/status").read_text())
        return int(found[1]) / 1024 if found else 0

    def close(self) -> None:
        with self.process, self.log:
            self.process.kill()


def _check(worker: Worker, case: Case, tolerance: float) -> None:
    for call in range(len(case.checked)):
        outputs, expected = worker.receive(), case.expected(call)
        if len(outputs) != len(expected):
            raise Failure(f"{len(outputs)} outputs, not {len(expected)}")
        for got, (name, wanted) in zip(outputs, expected.items(), strict=True):
            if got.shape != wanted.shape:
                raise Failure(f"{name} has shape {list(got.shape)}, not {list(wanted.shape)}")
            error = np.abs(got - wanted).max() / np.abs(wanted).max()
            if not error <= tolerance:
                raise Failure(f"wrong result: in call {call + 1}, {name} is off by {error:.1e}, over {tolerance:.0e}")


def _play_round(worker: Worker, result: Result) -> None:
    attempts = []
    for _ in range(ATTEMPTS):
        start, waited = time.perf_counter(), worker.waited()
        attempts.append(worker.time(ROUND_SECONDS))
        if worker.waited() - waited < DISTURBED * (time.perf_counter() - start):
            break
    else:
        result.disturbed_rounds += 1
    result.rounds_ms.append(min(attempts))
    result.peak_mib = worker.peak_mib()


def measure(case: Case, contenders: list[str], tolerance: float, threads: int, rounds: int) -> dict[str, Result]:
    results = {name: Result() for name in contenders}
    with contextlib.ExitStack() as stack:
        workers = {name: stack.enter_context(contextlib.closing(Worker(name, case, threads))) for name in contenders}

        def each(order: list[str], action: Callable[[Worker, Result], object]) -> None:
            for name in order:
                if results[name].failure is None:
                    try:
                        action(workers[name], results[name])
                    except Failure as failure:
                        results[name].failure = str(failure)
                        workers[name].process.kill()

        each(contenders, lambda worker, _: _check(worker, case, tolerance))
        each(contenders, lambda worker, _: worker.time(WARM_UP_SECONDS))
        for turn in range(rounds):
            first = turn % len(contenders)
            each(contenders[first:] + contenders[:first], _play_round)
    return results
