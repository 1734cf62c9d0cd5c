"""Replicas that differ, fail, die or stall, on one host and on two."""

import os
import shutil
import signal
import subprocess
from contextlib import contextmanager

import numpy as np
import onnx
import pytest

from support import random
from support.command import TENON
from support.mpi import MPIRUN, is_running, mpirun, replicas_under, wait_until
from support.training import LINEAR, cut, reference_sgd, with_weights

ENDLESS = ["train.steps=1000000000", "train.checkpoint.every=20", "data.validation=null"]
SECONDS_TO_STOP = 30


@contextmanager
def training(project, *settings, launcher=(), **options):
    """Gives the process and its replicas' ids once there is a checkpoint. Afterwards, no replica may be left."""
    command = [*launcher, TENON, *project.arguments("train", *ENDLESS, *settings)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **options) as process:
        replicas = {}
        try:
            wait_until(lambda: project.checkpoints() or process.poll() is not None)
            assert process.poll() is None, process.stderr.read()
            replicas = replicas_under(process.pid)
            assert sorted(replicas) == [0, 1]
            yield process, replicas
            wait_until(lambda: not any(map(is_running, replicas.values())), SECONDS_TO_STOP)
        finally:
            for pid in filter(is_running, replicas.values()):
                os.kill(pid, signal.SIGKILL)
            process.terminate()


def stderr_at_the_end(process):
    return process.communicate(timeout=SECONDS_TO_STOP)[1]


def assert_resumes(project, *settings, launcher=()):
    steps = project.checkpoints()[-1] + 3
    arguments = project.arguments("train", *ENDLESS, f"train.steps={steps}", "--resume", *settings)
    done = subprocess.run([*launcher, TENON, *arguments], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0 and f"resuming after step {steps - 3}" in done.stderr, done.stderr
    batches = cut(project.samples, 4)
    losses, _ = reference_sgd(project.weights, [[batches[i % len(batches)]] for i in range(steps)], [0.1] * steps)
    assert project.logged("loss") == pytest.approx(losses, rel=1e-3, abs=1e-5)


@pytest.mark.parametrize("rank", [0, 1])
def test_a_killed_replica_stops_all(project, rank):
    with training(project, "replicas=2") as (process, replicas):
        os.kill(replicas[rank], signal.SIGKILL)
        assert "a replica was ended by signal 9" in stderr_at_the_end(process)
        assert process.returncode == 1
    assert_resumes(project, "replicas=3")


def test_a_killed_launcher_leaves_no_replica(project):
    with training(project, "replicas=2") as (process, _):
        process.kill()
    assert_resumes(project)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGHUP])
def test_a_signal_writes_a_checkpoint(project, number):
    with training(project, "replicas=2", launcher=["env", "--default-signal"]) as (process, _):
        process.send_signal(number)
        assert "stopped after step" in stderr_at_the_end(process)
        assert process.returncode == 128 + number
    assert project.checkpoints()[-1] == project.logged("step")[-1]


def test_a_stalled_replica_is_given_up(project):
    with training(project, "replicas=2", env=os.environ | {"TENON_COLLECTIVE_TIMEOUT": "4"}) as (process, replicas):
        os.kill(replicas[1], signal.SIGSTOP)
        assert "replica 0 has waited 4 s for the others" in stderr_at_the_end(process)
        assert process.returncode == 1


def test_an_error_on_one_replica_stops_all(project):
    project.samples["label"][7] = 99
    np.savez(project.folder / "train.npz", **project.samples)
    message = project.train("replicas=2", status=1, timeout=120).stderr
    assert "replica 1: step 2" in message and "99" in message


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("model=other.onnx", "the model's checksum is"),
        ("data.train=validation.npz", "the number of samples is 22 on replica 0, but 9 on replica 1"),
        ("train.optimizer.lr=0.2", "train.optimizer is {type: sgd, lr: 0.1} on replica 0"),
        ("replicas=3", "replicas is 3, but this run has 2"),
    ],
)
def test_replicas_that_differ_are_refused(project, setting, words):
    onnx.save(with_weights(LINEAR, **project.weights | {"b": random(3)}), project.folder / "other.onnx")
    # Open MPI 5.0 crashes if it is given a command for each replica.
    second_differs = f'[ "$OMPI_COMM_WORLD_RANK" = 0 ] || set -- "$@" --set={setting}; exec "$@"'
    command = ["sh", "-c", second_differs, "sh", TENON, *project.arguments("train")]
    assert words in mpirun(2, *command, status=1, cwd=project.folder).stderr
    assert not project.output.exists()


@pytest.fixture
def two_hosts(tmp_path):
    """Two network namespaces with a cable between them and none to anything else. Gives mpirun's command."""
    first, second = names = [f"tenon-test-{os.getpid()}-{i}" for i in (1, 2)]
    if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", first], capture_output=True).returncode != 0:
        pytest.skip("network namespaces need iproute2 and root's rights")
    try:
        commands = [f"netns add {second}", f"link add cable netns {first} type veth peer name cable netns {second}"]
        for i, name in enumerate(names, 1):
            commands += [f"-n {name} addr add 192.0.2.{i}/24 dev cable"]
            commands += [f"-n {name} link set {link} up" for link in ("cable", "lo")]
        for command in commands:
            done = subprocess.run(["ip", *command.split()], capture_output=True, text=True)
            if done.returncode != 0:
                pytest.skip(f"ip {command}: {done.stderr}")
        # Stands in for ssh, which is given a host and a command line.
        agent = tmp_path / "enter"
        agent.write_text(
            f'#!/bin/sh\nshift\nexec ip netns exec {second} unshare --uts sh -c "hostname second; $*"\n',
        )
        agent.chmod(0o755)
        over_tcp = ["--mca", "pml", "ob1", "--mca", "btl", "self,tcp", "--mca", "plm_rsh_agent", agent]
        hosts = ["--leave-session-attached", "--host", "192.0.2.1,192.0.2.2", "-n", "2"]
        yield ["ip", "netns", "exec", first, *MPIRUN, *over_tcp, *hosts]
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)


def test_two_hosts_survive_a_killed_rank(project, two_hosts):
    with training(project, launcher=two_hosts) as (process, replicas):
        assert len({os.readlink(f"/proc/{pid}/ns/net") for pid in replicas.values()}) == 2
        os.kill(replicas[1], signal.SIGKILL)
        assert "signal 9" in stderr_at_the_end(process)
    assert_resumes(project, "train.shard_optimizer=true", launcher=two_hosts)
