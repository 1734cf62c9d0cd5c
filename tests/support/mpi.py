"""Runs programs under mpirun, and watches their processes."""

import subprocess
import time
from pathlib import Path

MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "--stdin", "none"]
ONE_HOST = ["--mca", "plm_rsh_agent", "false", "--mca", "pml", "ob1"]


def mpirun(replicas, *program, status=0, **options):
    """Checks the exit status, and returns the finished process."""
    command = [*MPIRUN, *ONE_HOST, "-n", str(replicas), *map(str, program)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=120, **options)
    assert done.returncode == status, done.stderr
    return done


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the wait ran out"
        time.sleep(0.05)


def replicas_under(pid):
    """The process ids of the replicas that descend from a process, by rank."""
    found = {}
    for children in Path(f"/proc/{pid}/task").glob("*/children"):
        for child in map(int, children.read_text().split()):
            for variable in Path(f"/proc/{child}/environ").read_bytes().split(b"\0"):
                if variable.startswith(b"OMPI_COMM_WORLD_RANK="):
                    found[int(variable.partition(b"=")[2])] = child
            found |= replicas_under(child)
    return found


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False
