"""Trains the examples on tables for one epoch, on their rows and on many copies of them, and times JPEG decoding.

python tests/bench/tables.py [forecast | shapes | capitals | jpeg]
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
TABLES = {"forecast": "load.csv", "shapes": "images", "capitals": "questions.jsonl"}
PHOTOS = 512


def measure(*arguments):
    """The processor's seconds, and the peak memory in MiB."""
    process = subprocess.Popen([ROOT / "build/bin/tenon", *arguments, "--threads=1"], stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, arguments
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def repeat(source, times, copy):
    if source.is_dir():
        for kind in source.iterdir():
            for i in range(times):
                shutil.copytree(kind, copy / kind.name / str(i))
        return
    lines = source.read_text().splitlines(keepends=True)
    header = lines.pop(0) if source.suffix == ".csv" else ""
    with open(copy, "w") as table:
        table.write(header)
        table.writelines(line for _ in range(times) for line in lines)


def time_example(name, folder):
    for times in (1, 10, 100, 1000):
        copy = folder / f"{times}-{TABLES[name]}"
        repeat(ROOT / "configs" / name / TABLES[name], times, copy)
        settings = [f"data.train={copy}", "train.epochs=1", "train.validate_every=", f"output={folder}/out"]
        seconds, memory = measure("train", ROOT / f"configs/{name}.yaml", *(f"--set={each}" for each in settings))
        print(f"{name}, {times} times the rows: {seconds:.2f} s, {memory:.0f} MiB", flush=True)


def time_jpeg(folder):
    """On scikit-learn's two photographs of 640 x 427 pixels, beside Pillow."""
    import time

    import numpy as np
    from PIL import Image
    from sklearn.datasets import load_sample_images

    (folder / "photos").mkdir()
    for i, photo in enumerate(load_sample_images().filenames * (PHOTOS // 2)):
        (folder / f"photos/{i}.jpg").symlink_to(photo)
    (folder / "mean.onnxtxt").write_text(
        '<ir_version: 8, opset_import: ["": 17]> g (float[N, 3, H, W] x) => (y) { y = GlobalAveragePool(x) }'
    )
    (folder / "s.yaml").write_text("{model: mean.onnxtxt, data: {arrays: {x: {type: image, column: file, size: 224}}}}")
    seconds, _ = measure("run", folder / "s.yaml", "-i", folder / "photos", "-o", folder / "means.csv")
    start = time.process_time()
    for file in (folder / "photos").iterdir():
        np.asarray(Image.open(file).resize((224, 224), Image.BILINEAR), np.float32)
    print(
        f"a JPEG: {seconds / PHOTOS * 1e3:.2f} ms, and in Pillow {(time.process_time() - start) / PHOTOS * 1e3:.2f} ms"
    )


if __name__ == "__main__":
    for name in sys.argv[1:] or [*TABLES, "jpeg"]:
        with tempfile.TemporaryDirectory() as scratch:
            time_jpeg(Path(scratch)) if name == "jpeg" else time_example(name, Path(scratch))
