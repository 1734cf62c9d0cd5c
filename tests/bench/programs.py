"""Runs published programs on onnxruntime and on tenon.onnxruntime, and compares their results and their times.

pip install magika rapidocr-onnxruntime silero-vad piper-tts fastembed
"""

import pickle
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

ROOT = Path(__file__).resolve().parents[2]
SENTENCES = ["The quick brown fox jumps over the lazy dog.", "A runtime that also trains.", "Every op is a plugin."]
ROUNDS = 3

# Each gives a function that does the program's work, and returns text and numbers.


def magika(folder):
    from magika import Magika

    program, files = Magika(), sorted((ROOT / "docs").iterdir()) + sorted((ROOT / "core/run").iterdir())

    def work():
        results = program.identify_paths(files)
        return [str(each.output.label) for each in results], [each.score for each in results]

    return work


def rapidocr(folder):
    from PIL import Image, ImageDraw
    from rapidocr_onnxruntime import RapidOCR

    program, page = RapidOCR(), Image.new("RGB", (960, 320), "white")
    ImageDraw.Draw(page).multiline_text((20, 20), "\n".join(SENTENCES), fill="black", font_size=36, spacing=40)

    def work():
        lines, _ = program(np.asarray(page))
        return [line[1] for line in lines], [line[2] for line in lines]

    return work


def piper(folder):
    from huggingface_hub import hf_hub_download
    from piper import PiperVoice, SynthesisConfig

    name = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    voice = PiperVoice.load(*(hf_hub_download("rhasspy/piper-voices", name + end) for end in ("", ".json")))
    without_noise = SynthesisConfig(noise_scale=0, noise_w_scale=0)

    def work():
        return [], np.concatenate([part.audio_float_array for part in voice.synthesize(SENTENCES[0], without_noise)])

    if not (folder / "speech.npy").exists():
        np.save(folder / "speech.npy", work()[1])
    return work


def silero(folder):
    import torch
    from silero_vad import get_speech_timestamps, load_silero_vad

    speech = np.load(folder / "speech.npy")
    speech = np.interp(np.arange(0, len(speech), 22050 / 16000), np.arange(len(speech)), speech)
    model, sound = load_silero_vad(onnx=True), torch.tensor(np.tile(np.pad(speech, 16000), 4), dtype=torch.float32)
    return lambda: (get_speech_timestamps(sound, model), model.audio_forward(sound, 16000).numpy())


def fastembed(folder):
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    name = "Xenova/all-MiniLM-L6-v2"
    TextEmbedding.add_custom_model(name, PoolingType.MEAN, True, ModelSource(hf=name), dim=384)
    program = TextEmbedding(name, cache_dir=str(folder))
    return lambda: ([], list(program.embed([" ".join(SENTENCES * (1 + i % 4)) for i in range(16)])))


PROGRAMS = {program.__name__: program for program in (magika, rapidocr, piper, silero, fastembed)}


def measure(name, runtime, folder):
    if runtime == "tenon":
        sys.path.insert(0, str(ROOT / "build/python"))
        import tenon.onnxruntime

        tenon.onnxruntime.install()
    work, seconds = PROGRAMS[name](Path(folder)), []
    for _ in range(8):
        start = time.perf_counter()
        result = work()
        seconds.append(time.perf_counter() - start)
    (Path(folder) / runtime).write_bytes(pickle.dumps((statistics.median(seconds[2:]), *result)))


def compare(name, folder):
    runs = {"onnxruntime": [], "tenon": []}
    for runtime in list(runs) * ROUNDS:
        subprocess.run([sys.executable, __file__, name, runtime, folder], check=True)
        runs[runtime].append(pickle.loads((Path(folder) / runtime).read_bytes()))
    theirs, ours = (min(each, key=lambda run: run[0]) for each in runs.values())
    error = np.abs(np.subtract(ours[2], theirs[2])).max()
    verdict = "the same" if ours[1] == theirs[1] and error < 1e-3 else "DIFFERENT"
    times = f"{1e3 * theirs[0]:6.1f} ms {1e3 * ours[0]:6.1f} ms"
    print(f"{name:10} {times}  {theirs[0] / ours[0]:.2f}  {verdict}, within {error:.0e}")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        measure(*sys.argv[1:])
    else:
        with tempfile.TemporaryDirectory() as scratch:
            for chosen in PROGRAMS:
                compare(chosen, scratch)
