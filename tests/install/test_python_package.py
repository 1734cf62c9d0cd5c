"""The module among other packages: packs that they bring, libraries that they load, and the wheel's own."""

import json
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from support import BUILD
from support.installation import run
from support.packs import example_pack
from support.training import Project

CUBED = """<ir_version: 10, opset_import: ["": 18, "com.acme": 1]>
g (float[N, 5] x) => (float[N, 3] y) {
    linear = Gemm(x, w, b)
    y = com.acme.Cube <scale = 0.1> (linear)
}"""

USES_CUBE = """
import numpy as np, onnx, tenon, tenon.backend

builder = tenon.Builder(opsets={"com.acme": 1})
builder.output(builder.op("com.acme.Cube", builder.input("x", "float32", [1]), outputs=["y"]))
x = np.float32([2])
assert tenon.InferenceSession(builder).run(None, {"x": x}) == [8]
backward = tenon.grad(builder, of=["y"], wrt=["x"])
assert tenon.InferenceSession(backward).run(["x.grad"], {"x": x, "y.grad": x / 2}) == [12]
assert tenon.backend.run_node(onnx.helper.make_node("Cube", ["x"], ["y"], domain="com.acme"), [x]) == (8,)
loss = {"type": "cross_entropy", "output": "y", "target": "label"}
assert tenon.TrainingSession("model.onnx", loss=loss, optimizer={"type": "sgd"}).step(dict(np.load("train.npz"))) > 0
"""

USES_ALL = """
x = numpy.load("train.npz")["x"]
model = onnx.load("model.onnx")
onnx.checker.check_model(model, full_check=True)
w, b = (torch.tensor(onnx.numpy_helper.to_array(weight)) for weight in model.graph.initializer)
for runtime in (tenon, onnxruntime):
    (y,) = runtime.InferenceSession(model.SerializeToString()).run(None, {"x": x})
    torch.testing.assert_close(torch.tensor(y), torch.tensor(x) @ w + b)
"""

TEST_PACKAGES = sysconfig.get_path("platlib")
# What the manylinux standard lets a wheel take from the system.
SYSTEM_LIBRARIES = r"(ld-linux.*|libc|libm|libdl|libpthread|libgcc_s|libstdc\+\+|libz)\.so\.\d+"


@pytest.fixture
def site(tmp_path):
    """The environment of a Python that has the built module, and a distribution with the example pack."""
    (tmp_path / "site/acme/packs").mkdir(parents=True)
    shutil.copy(example_pack("cube") / "acme.so", tmp_path / "site/acme/packs")
    (tmp_path / "site/acme/__init__.py").write_text("import tenon\n")
    add_distribution("acme", "acme.packs")
    return {"PYTHONPATH": f"{BUILD / 'python'}:{tmp_path / 'site'}"}


def add_distribution(name, package):
    folder = Path(f"site/{name}-1.0.dist-info")
    folder.mkdir()
    (folder / "METADATA").write_text(f"Name: {name}\nVersion: 1.0\n")
    (folder / "entry_points.txt").write_text(f"[tenon.packs]\n{name} = {package}\n")


def test_the_module_and_the_replicas_find_an_entry_points_pack(site, tmp_path):
    project = Project(tmp_path, CUBED)
    run(sys.executable, "-c", USES_CUBE, env=site)
    run(sys.executable, "-m", "tenon", *project.arguments("train", "replicas=2"), env=site)
    assert len(project.logged("loss")) == 6


def test_such_packs_come_just_before_the_installations_own(site, tmp_path):
    for folder in ("option", "variable"):
        Path(folder).mkdir()
        shutil.copy(example_pack("cube") / "acme.so", folder)
    env = site | {"TENON_PLUGIN_PATH": tmp_path / "variable"}
    listing = run(sys.executable, "-m", "tenon", "packs", "--json", "--plugins=option", env=env).stdout
    folders = [Path(pack["file"]).parent.name for pack in json.loads(listing)["packs"]]
    assert list(dict.fromkeys(folders)) == ["option", "variable", "packs", "plugins"]

    # The module has its own way to the same order. A refusal's warning shows when a file is loaded.
    for folder in ("option", "variable", "site/acme/packs"):
        Path(folder, "broken.so").write_text("no library")
    warnings = run(sys.executable, "-c", "import tenon; tenon.Builder(plugins='option')", env=env).stderr
    assert re.findall(r"(\w+)/broken.so", warnings) == ["option", "variable", "packs"]


@pytest.mark.parametrize("package", ["absent", "absent.packs", "os", "acme:packs"])
def test_a_broken_entry_point_is_named_and_the_others_load(site, package):
    add_distribution("aardvark", package)
    done = run(sys.executable, "-m", "tenon", "ops", "Cube", env=site)
    assert done.stderr.count("the entry point 'aardvark' in tenon.packs is ignored") == 1
    assert "com.acme.Cube" in done.stdout


def test_the_command_ends_quietly_when_its_reader_has_gone(site):
    with subprocess.Popen([sys.executable, "-m", "tenon", "ops"], env=site, stdout=subprocess.PIPE) as command:
        command.stdout.close()
    assert command.returncode == -signal.SIGPIPE


def test_a_new_pack_becomes_a_wheel(repaired_wheel):
    run(repaired_wheel.command, "pack", "new", "my-ops")
    pip = [repaired_wheel.python, "-m", "pip"]
    square = [repaired_wheel.command, "run", "my-ops/square.onnxtxt"]

    run(*pip, "install", "--no-index", "--no-build-isolation", "./my-ops")
    try:
        assert "0.5, 2, 4.5" in run(*square).stdout
        run(repaired_wheel.python, "-c", "import tenon; tenon.InferenceSession('my-ops/square.onnxtxt')")
    finally:
        run(*pip, "uninstall", "--yes", "my_ops_pack")
    assert "Square (com.example.my_ops" in run(*square, status=1).stderr


@pytest.mark.parametrize("order", ["tenon, numpy, onnx, onnxruntime, torch", "torch, onnxruntime, onnx, numpy, tenon"])
@pytest.mark.parametrize("kind", ["build", "repaired_wheel"])
def test_it_shares_a_process_with_other_runtimes(kind, order, project, request):
    python, path = sys.executable, BUILD / "python"
    if kind != "build":
        python, path = request.getfixturevalue(kind).python, TEST_PACKAGES
    run(python, "-c", f"import {order}\n{USES_ALL}", env={"PYTHONPATH": path})


def test_the_repaired_wheel_takes_only_mpi_from_the_system(repaired_wheel):
    prefix = repaired_wheel.prefix
    binaries = [prefix / "bin/tenon", *prefix.rglob("*.so"), *prefix.parent.glob("tenon_runtime.libs/*")]
    outside = set()
    for binary in binaries:
        found = dict(re.findall(r"\t(\S+) => (.*) \(", run("ldd", binary).stdout))
        for name in re.findall(r"Shared library: \[(.*)\]", run("readelf", "--dynamic", binary).stdout):
            if not re.fullmatch(SYSTEM_LIBRARIES, name) and not Path(found[name]).is_relative_to(prefix.parent):
                outside.add(name.partition(".")[0])
    assert outside == {"libmpi"}
