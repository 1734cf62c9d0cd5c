"""An installed Tenon, used as from a user's shell."""

import json
import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

# None of these may lead back to the checkout.
SEARCH_PATHS = ("PYTHONPATH", "LD_LIBRARY_PATH", "CMAKE_PREFIX_PATH", "TENON_PLUGIN_PATH")


def run(*command, status=0, env=None, **options):
    """Checks the exit status, and returns the finished process. `env` adds to the environment."""
    clean = {name: value for name, value in os.environ.items() if name not in SEARCH_PATHS}
    added = {name: str(value) for name, value in (env or {}).items()}
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=clean | added, **options)
    assert done.returncode == status, done.stdout + done.stderr
    return done


def build_project(source, folder, *options):
    run("cmake", "-S", source, "-B", folder, "-G", "Ninja", *options)
    run("cmake", "--build", folder)


@dataclass
class Installation:
    prefix: Path
    command: Path
    python: Path | None = None

    def packs(self, **options):
        return json.loads(run(self.command, "packs", "--json", **options).stdout)["packs"]


def make_venv(folder, *requirements):
    """A fresh Python environment, in which pip has installed Tenon and whatever else is named."""
    python = folder / "bin" / "python3"
    run("python3", "-m", "venv", folder)
    run(python, "-m", "pip", "install", "--no-compile", *requirements)
    prefix = run(python, "-c", "import tenon; print(tenon.prefix)", cwd=folder).stdout.strip()
    return Installation(Path(prefix), folder / "bin" / "tenon", python)
