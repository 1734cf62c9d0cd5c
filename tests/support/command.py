"""Runs the `tenon` command."""

import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / "build"
TENON = BUILD / "bin" / "tenon"


def cli(*arguments, status=0, **options):
    """Checks the exit status, and returns the finished process with its stdout and stderr."""
    done = subprocess.run([TENON, *map(str, arguments)], capture_output=True, text=True, errors="replace", **options)
    assert done.returncode == status, done.stderr
    return done
