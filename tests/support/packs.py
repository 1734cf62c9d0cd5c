"""Builds packs as a vendor would: outside the tree, against the built SDK."""

import functools
import json
import subprocess

from support.command import BUILD, ROOT, cli

INCLUDE = ROOT / "sdk" / "include"


@functools.cache
def example_pack(name):
    """The folder that holds the built sdk/examples/<name>."""
    folder = BUILD / "examples" / name
    source = ROOT / "sdk" / "examples" / name
    for command in (["-S", source, "-B", folder, "-G", "Ninja", f"-DCMAKE_PREFIX_PATH={BUILD}"], ["--build", folder]):
        done = subprocess.run(["cmake", *command], capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
    return folder


def pack_of_tests(name):
    """The folder that holds the built tests/packs/<name>."""
    return BUILD / "tests" / "packs" / name


def check_pack(file, *arguments, **options):
    """The report of `tenon pack check`, which finds no fault unless `status` is 1."""
    return json.loads(cli("pack", "check", file, "--json", *arguments, **options).stdout)


def compile_pack(folder, *command, include=INCLUDE, name="acme"):
    """With the flags of tenon_add_pack()."""
    flags = ["-shared", "-fPIC", "-fvisibility=hidden", "-Wall", "-Werror", f"-I{include}", "-Wl,-z,defs"]
    flags += [
        f"-Wl,--version-script={ROOT}/sdk/cmake/pack.map",
        f'-DTENON_PACK_NAME="{name}"',
        '-DTENON_PACK_VERSION="1"',
    ]
    subprocess.run([*command, *flags, "-o", folder / "pack.so"], check=True)
    return folder / "pack.so"
