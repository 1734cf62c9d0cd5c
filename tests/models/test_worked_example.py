"""Follows docs/training.md to the letter."""

import os
import re
import subprocess
import sys

import pytest

from support import BUILD, ROOT


@pytest.mark.unsanitized("nearly all its time is PyTorch's exporter")
def test_from_pytorch_to_onnxruntime(tmp_path):
    blocks = re.findall(r"```\w+\n(.*?)```", (ROOT / "docs/training.md").read_text(), re.DOTALL)
    export, session_file, commands, deploy = blocks[:4]
    options = {"cwd": tmp_path, "env": os.environ | {"PATH": f"{BUILD / 'bin'}:{os.environ['PATH']}"}}
    subprocess.check_call([sys.executable, "-c", export], **options)
    (tmp_path / "tune.yaml").write_text(session_file)
    subprocess.check_call(["sh", "-ec", commands], **options)
    assert float(subprocess.check_output([sys.executable, "-c", deploy], **options)) > 0.9
