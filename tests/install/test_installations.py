"""What every kind of installation must do."""

import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

from support import BUILD, ROOT, assert_close
from support.installation import build_project, run
from support.training import cut, reference_sgd

# The .deb holds the files of the moved tree, and the plain wheel the headers of the repaired one.
with_each_sdk = pytest.mark.parametrize("installation", ["moved_tree", "repaired_wheel"], indirect=True)


def test_it_has_every_pack_and_uses_nothing_of_the_checkout(installation):
    packs = installation.packs()
    built = (BUILD / "lib/tenon/plugins").glob("*.so")
    assert {Path(pack["file"]) for pack in packs} == {installation.prefix / file.relative_to(BUILD) for file in built}
    assert [pack["refused"] for pack in packs if pack["refused"]] == []
    for file in installation.prefix.glob("lib/cmake/Tenon/*"):
        assert str(ROOT) not in file.read_text()


@pytest.mark.parametrize("kind", ["build", "moved_tree"])
def test_no_library_is_looked_for_in_the_current_folder(kind, request):
    prefix = BUILD if kind == "build" else request.getfixturevalue(kind).prefix
    listing = run("readelf", "--dynamic", prefix / "bin/tenon", *prefix.glob("lib/**/*.so")).stdout
    entries = [entry for path in re.findall(r"Library r\w*path: \[(.*)\]", listing) for entry in path.split(":")]
    assert "$ORIGIN/../lib" in entries
    assert all(entry.startswith(("/", "$ORIGIN")) for entry in entries), entries


def test_the_first_example_trains(installation):
    example = installation.prefix / "share/tenon/configs/fashion_lstm.yaml"
    run(installation.command, "train", example, "--set=train.steps=100", "--set=train.schedule.warmup_steps=10")
    last = json.loads(Path("runs/fashion_lstm/metrics.jsonl").read_text().splitlines()[-1])
    assert last["val_accuracy"] > 0.5
    onnx.checker.check_model("runs/fashion_lstm/model.onnx")


def test_two_replicas_train(installation, project):
    run(installation.command, *project.arguments("train", "replicas=2"))
    batches = cut(project.samples, 4)
    losses, _ = reference_sgd(project.weights, [[batch] for batch in batches], [0.1] * len(batches))
    assert project.logged("loss") == pytest.approx(losses, rel=1e-5)


@with_each_sdk
@pytest.mark.parametrize("language", ["cpp", "c"])
def test_a_new_pack_builds_and_passes_its_check(installation, language):
    run(installation.command, "pack", "new", "mine", "--lang", language)
    build_project("mine", "built")
    assert f"Tenon_DIR:PATH={installation.prefix}/lib/cmake/Tenon" in Path("built/CMakeCache.txt").read_text()
    report = json.loads(run(installation.command, "pack", "check", "built/mine.so", "--json").stdout)
    assert report["checked"] and not report["faults"]
    run("ctest", "--test-dir", "built", "--no-tests=error", "--output-on-failure")


@with_each_sdk
def test_a_short_program_runs_a_model(installation, project, tmp_path):
    source = shutil.copytree(ROOT / "examples/inference", tmp_path / "source")
    assert len((source / "run_model.cpp").read_text().splitlines()) < 20
    build_project(source, "built", f"-DCMAKE_PREFIX_PATH={installation.prefix}")
    link = shlex.split(run("ninja", "-C", "built", "-t", "commands").stdout.splitlines()[-1])
    libraries = {Path(word).name for word in link if word.startswith("-l") or ".so" in word}
    assert libraries == {"libtenon.so", "libtenon_frontend.so"}

    x = project.samples["x"]
    np.savez("x.npz", x=x)
    name, *values = run("built/run_model", "model.onnx", "x.npz").stdout.split()
    assert name == "y"
    assert_close(np.float32(values).reshape(-1, 3), x @ project.weights["w"] + project.weights["b"], 1e-4)
