"""Living in someone else's process: forks and signals."""

import os
import resource
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest

import tenon
from support import BUILD, assert_close, random
from support.packs import pack_of_tests
from support.training import with_weights


def test_a_forked_child_starts_workers_of_its_own():
    x = random(512, 512)
    session = tenon.InferenceSession(with_weights("g (float[512, 512] x) => (y) { y = MatMul(x, x) }"), threads=2)
    (before,) = session.run(None, {"x": x})
    if (child := os.fork()) == 0:
        is_right = np.array_equal(session.run(None, {"x": x})[0], before)
        os._exit(len(os.listdir("/proc/self/task")) if is_right else 0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) >= 2


@pytest.mark.unsanitized("the sanitizer's build reuses no block")
def test_a_decoders_many_outputs_are_reused_whichever_is_freed_last():
    names = [f"y{i}" for i in range(60)]
    nodes = " ".join(f"{name} = Softplus({before})" for before, name in zip(["x", *names], names, strict=False))
    text = f"g (float[N] x, float[M] z) => (logits, {', '.join(names)}) {{ {nodes}  logits = Neg(z) }}"
    session, feed = tenon.InferenceSession(with_weights(text), threads=1), {"x": random(100_000), "z": random(20_000)}
    for _ in range(3):
        before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
        logits = session.run(None, feed)[0]
        del logits
    assert resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before < 300  # of 6,000 pages


def test_a_packs_libraries_do_not_keep_a_hangup_from_the_program():
    folder = str(pack_of_tests("takes_hangups"))
    program = f"""
import signal, tenon
signal.signal(signal.SIGHUP, lambda *_: print("hung up"))
tenon.Builder(plugins={folder!r})
signal.raise_signal(signal.SIGHUP)"""
    done = subprocess.run([sys.executable, "-c", program], cwd=BUILD / "python", capture_output=True, text=True)
    assert done.stdout == "hung up\n", done.stderr


@pytest.mark.parametrize("body", ["Neg", "Identity"])
def test_a_signal_stops_an_endless_run_and_the_session_goes_on(body):
    class Stop(Exception):
        pass

    def stop(*_):
        raise Stop

    text = f"""g (float[4] x, int64 trips) => (y) {{
        y = Loop(trips, , x) <body = h (int64 i, bool on, float[4] a) => (bool on, float[4] b) {{ b = {body}(a) }}>
    }}"""
    session, x = tenon.InferenceSession(with_weights(text)), random(4)
    earlier = signal.signal(signal.SIGUSR1, stop)
    try:
        threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGUSR1)).start()
        with pytest.raises(Stop):
            session.run(None, {"x": x, "trips": 2**62})
    finally:
        signal.signal(signal.SIGUSR1, earlier)
    assert_close(session.run(None, {"x": x, "trips": 2}), [x])
