"""tenon pack check."""

import os
import re
import subprocess

import pytest

from support import BUILD, ROOT, cli
from support.packs import check_pack, pack_of_tests

FAULTY = pack_of_tests("faulty") / "faulty.so"
FAULTS = {
    "crash_on_loading": "loading it: it crashes: Aborted",
    "crash": "Square-1 on [4, 4] in -1..1 (float32): it crashes: Aborted",
    "exit": "ends the process with status 0",
    "hang": "does not finish in 2 seconds",
    "overrun": "writes past the end of the output y",
    "underrun": "writes before the start of the output y",
    "scratch_overrun": "writes past the end of its scratch memory",
    "writes_input": "writes into the input x",
    "unwritten": "leaves element 15 of the output y unwritten",
    "accumulates": "or only adds to it",
    "reads_past": "reads memory that it has not been given",
    "in_place": "is wrong when the output y takes the place of the input x",
    "threads": "not the same on two threads",
    "shape_too_large": "element 16 of the output y unwritten, or only adds to it; it is inferred as float32[5, 4]",
    "shape_too_small": "writes past the end of the output y",
    "shape_guessed": "the shape rule of com.test.Square, given sizes that are not known yet, infers float32[1, ?]",
    "shape_symbols": "a wrong equality of sizes; it is float32[2, 3, 37]",
    "allocates_otherwise": "disagrees with the shape rule",
    "gradient": "but finite differences give",
    "gradient_shape": "the gradient of its input x is float32[]",
    "expansion": "not the same from the expansion as from the kernel",
    "rewrite": "not the same with fixed shapes and the rewrites",
    "override": "Neg-6 on [4, 4] in -1..1 (float32): the result is not the same as without this pack",
    "device": "not the same on faulty as on the CPU",
    "device_rewrite": "not the same on faulty as on the CPU",
    "device_overrun": "the faulty kernel of com.test.Square writes past the end",
    "example": "the example does not run",
    "extends_nothing": "extends com.test.Sqare, which no pack defines",
}

# A gradient that is wrong in these variations of the example; or what else is found.
SCAN_BUGS = {
    "reverse_ignored": "reverse = 1.*finite differences",
    "scale_ignored": "scale = .*the gradient of x .*finite differences",
    "start_ignored": r"\[3\], \[2, 3\].*finite differences",
    "last_gradient_ignored": "-> 2.*finite differences",
    "absent_gradient_read": "-> 2.*crashes|-> 2.*ends the process",
    "last_unwritten_if_empty": r"\[2, 0, 3\].*the output last unwritten",
    "channels_past_64": r"131\].*finite differences",
    "steps_past_1024": "1153.*finite differences",
    "softplus_overflows": "something overflows on the way",
    "rate_unchecked": "reaches past the end of the input rate",
    "scratch_overrun": "past the end of its scratch memory",
    "scratch_shared": "has a race",
    "sum_unlocked": "has a race",
    "static_buffer": "has a race: .* while another thread makes a call",
}

REGION_FAULTS = {
    "attribute": "LeakyRelu.*alpha = .*not the same as on the CPU",
    "long": "1153.*unwritten",
    "fusion": "Neg.*, then LeakyRelu.*not the same as on the CPU",
    "inner_output": "as an output too.*not the same as on the CPU",
    "claims_nothing": "the compiler of regions was never run",
    "relies_on": "relies on the pack absent, which is missing",
    "rewrites_nothing": "the rewrite 'idle' of Relu7, which no pack defines",
}

# The float inputs of these are settings or give only a shape, or the output is no float.
NO_SLOPES = "Bernoulli MelWeightMatrix RandomNormalLike RandomUniformLike Range".split()


def check_faulty(fault, *arguments, pack="faulty", **options):
    return check_pack(
        pack_of_tests(pack) / f"{pack}.so", *arguments, env=os.environ | {"TENON_TEST_FAULT": fault}, **options
    )


@pytest.mark.parametrize("fault", FAULTS)
def test_each_kind_of_fault_is_found(fault):
    (found,) = check_faulty(fault, *(["--timeout=2"] if fault == "hang" else []), status=1)["faults"]
    assert FAULTS[fault] in found


def test_without_its_fault_all_of_that_pack_is_checked():
    report = check_faulty("")
    assert len(report["checked"]) == 5 and report["not_checked"] == []


def test_it_says_what_it_could_not_check():
    assert check_faulty("absent_device")["not_checked"] == [
        "the kernels for faulty (the device 'faulty': it is unplugged)"
    ]
    done = cli("pack", "check", FAULTY, env=os.environ | {"TENON_TEST_FAULT": "needs_example"}, status=1)
    assert "com.test.Square-1: the gradient" in done.stdout
    assert "fault: com.test.Square-1: the cpu kernel for float32 was never run; add an example" in done.stdout


@pytest.mark.parametrize("bug", SCAN_BUGS)
def test_bugs_that_the_example_does_not_show(bug):
    faults = check_faulty(bug, "--op=Scan", pack="scan", status=1)["faults"]
    assert re.search(SCAN_BUGS[bug], faults[0]), faults


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_the_right_scan_passes(threads):
    report = check_faulty("", f"--threads={threads}", pack="scan")
    assert len(report["checked"]) == 4 and report["not_checked"] == []


@pytest.mark.parametrize("fault", REGION_FAULTS)
def test_faults_of_a_compiler_of_regions(fault):
    faults = check_faulty(fault, pack="faulty_regions", status=1)["faults"]
    assert re.search(REGION_FAULTS[fault], faults[0]), faults


def test_regions_are_checked_apart_from_the_users_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    report = check_faulty("", pack="faulty_regions")
    assert "Neg-6: in a region" in report["checked"] and report["not_checked"] == []
    assert list(tmp_path.iterdir()) == []


def test_one_op_alone():
    assert "the pack has no op 'Cube'" in check_faulty("", "--op=Cube", status=1)["faults"][0]
    assert check_faulty("override", "--op=com.test.Square")["notes"] == [
        "Neg-6: the cpu kernel for float32 of pack faulty hides that of pack math"
    ]


def test_other_exported_symbols_are_a_fault(tmp_path):
    (tmp_path / "leak.c").write_text("int helper(void) { return 1; }\n")
    frozen = ROOT / "tests/sdk/v1"
    subprocess.run(["gcc", "-shared", "-fPIC", frozen / "pack.c", "leak.c", "-o", "leaky.so"], cwd=tmp_path, check=True)
    (found,) = check_pack(tmp_path / "leaky.so", status=1)["faults"]
    assert "such as helper" in found


def test_a_file_that_is_no_pack(tmp_path):
    assert "is not a file" in cli("pack", "check", tmp_path / "absent.so", status=1).stderr
    (tmp_path / "text.so").write_text("words")
    assert "not a shared library" in cli("pack", "check", tmp_path / "text.so", status=1).stdout


@pytest.mark.parametrize("pack", sorted((BUILD / "lib/tenon/plugins").glob("*.so")), ids=lambda file: file.stem)
def test_first_party_packs_pass(pack):
    unchecked = [part for part in check_pack(pack, "--quick")["not_checked"] if part.partition("-")[0] not in NO_SLOPES]
    unchecked = [part for part in unchecked if not part.endswith("(it is a surrogate)")]
    assert [part for part in unchecked if re.search("the (cpu|opencl) kernel|^[^.]*: the gradient", part)] == []
