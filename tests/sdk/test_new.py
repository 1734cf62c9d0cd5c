"""tenon pack new."""

import subprocess

import numpy as np
import pytest

from support import Op, cli, random
from support.packs import check_pack


# `test` is a name that CMake keeps for itself.
@pytest.mark.parametrize(("name", "language"), [("my-ops", "cpp"), ("test", "c")])
def test_a_new_pack_builds_and_passes_at_once(tmp_path, name, language):
    cli("pack", "new", f"with space/{name}/", "--lang", language, cwd=tmp_path)
    folder = tmp_path / "with space" / name
    strict = [f"-DCMAKE_{each}_FLAGS=-Wall -Wextra -Werror" for each in ("C", "CXX")]
    for command in (["cmake", "-B", "build", *strict], ["cmake", "--build", "build"], ["ctest", "--test-dir", "build"]):
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
    assert "0 tests failed out of 2" in done.stdout
    assert check_pack(folder / "build" / f"{name}.so")["not_checked"] == []

    x, dy = random(2, 3), random(2, 3)
    square = Op(f"com.example.{name.replace('-', '_')}.Square", x, scale=3.0, options={"plugins": [folder / "build"]})
    square.check_values(3 * x**2)
    np.testing.assert_allclose(square.gradients(dy)[0], 6 * x * dy, rtol=1e-5)


@pytest.mark.parametrize(("name", "words"), [('a")', "cannot name"), ("math", "would hide"), ("mine", "exists")])
def test_a_bad_name_writes_nothing(tmp_path, name, words):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "README.md").write_text("keep")
    assert words in cli("pack", "new", name, cwd=tmp_path, status=1).stderr
    assert [file.name for file in tmp_path.rglob("*")] == ["mine", "README.md"]
    assert (tmp_path / "mine" / "README.md").read_text() == "keep"
