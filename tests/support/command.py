"""Finds the build that is tested, and runs its `tenon` command."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / os.environ.get("TENON_BUILD", "build")
SANITIZED = "libclang_rt.asan" in os.environ.get("LD_PRELOAD", "")
TENON = BUILD / "bin" / "tenon"
sys.path.insert(0, str(BUILD / "python"))


def cli(*arguments, status=0, **options):
    """Checks the exit status, and returns the finished process with its stdout and stderr."""
    done = subprocess.run([TENON, *map(str, arguments)], capture_output=True, text=True, errors="replace", **options)
    assert done.returncode == status, done.stderr
    return done


def pytest_with_simd(target, *arguments):
    """Runs tests in a process whose vector kernels use no instructions beyond `target`."""
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *map(str, arguments)]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | {"TENON_SIMD": target}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
