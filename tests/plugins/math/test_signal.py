import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from support import Const, Op, random


def as_complex(x):
    return x[..., 0].astype(float) + 1j * x[..., 1] if x.shape[-1] == 2 else x[..., 0].astype(float)


def as_parts(z):
    return np.stack([z.real, z.imag], -1) if np.iscomplexobj(z) else z[..., None]


@pytest.mark.parametrize(
    "formula, parts, attributes",
    [
        (np.fft.fft, 1, {}),
        (np.fft.fft, 2, {}),
        (np.fft.ifft, 1, {"inverse": 1}),
        (np.fft.ifft, 2, {"inverse": 1}),
        (np.fft.rfft, 1, {"onesided": 1}),
        (np.fft.irfft, 2, {"inverse": 1, "onesided": 1}),
    ],
)
@pytest.mark.parametrize("length", [None, 1, 4, 7, 16])
def test_dft(formula, parts, attributes, length):
    x = random(2, 6, 3, parts)
    Op("DFT", x, length, -3, **attributes).check(as_parts(formula(as_complex(x), length, axis=1)))


@pytest.mark.parametrize("length", [2, 3, 14, 97, 194, 400, 1001, 1024])
def test_lengths_of_every_kind(length):
    x = random(40, length, 2, dtype=np.float64)
    Op("DFT", x).check_values(as_parts(np.fft.fft(as_complex(x))))
    Op("DFT", x[..., :1]).check_values(as_parts(np.fft.fft(x[..., 0])))


def test_default_axes():
    x = random(2, 400, 3, 2)
    Op("DFT", x).check_values(as_parts(np.fft.fft(as_complex(x), axis=2)))
    Op("DFT", x, opset=17).check_values(as_parts(np.fft.fft(as_complex(x), axis=1)))


def test_stft():
    signal, window = random(2, 20, 1), random(6)
    frames = np.lib.stride_tricks.sliding_window_view(as_complex(signal), 6, 1)[:, ::4]
    Op("STFT", signal, Const(4), window).check(as_parts(np.fft.rfft(frames * window)))
    Op("STFT", signal, 4, None, 6, onesided=0).check(as_parts(np.fft.fft(frames)))


def test_stft_keeps_a_bin_that_is_fainter_than_the_rounding_of_its_terms():
    signal, window = np.float32([[1 + 2**-12, 1 + 2**-11]]), np.float32([1 + 2**-12, 1])
    assert Op("STFT", signal, 1, window).run()[0][0, 0, 1].tolist() == [2**-24, 0]


def test_windows():
    Op("HannWindow", 9, periodic=0).check(np.hanning(9))
    Op("BlackmanWindow", 8, output_datatype=11).check(np.blackman(9)[:8])
    Op("HammingWindow", 4).check([4 / 46, 25 / 46, 1, 25 / 46])


@pytest.mark.parametrize("settings", [(8, 16, 8192, 0.0, 4096.0), (80, 400, 16000, 20.0, 7600.0)])
def test_mel_filters(settings):
    filters = Op("MelWeightMatrix", *settings)
    filters.check_values(*ReferenceEvaluator(filters.model).run(None, filters.feed))


def test_refusals():
    Op("DFT", random(1, 4, 3)).refuses("[1, 4, 3]", "1 or 2")
    Op("DFT", random(1, 4, 2), onesided=1).refuses("onesided", "real")
    Op("DFT", random(1, 4, 2), 0).refuses("length is 0")
    Op("DFT", random(1, 4, 2), None, -1).refuses("axis -1")
    Op("STFT", random(1, 9, 1), Const(0), None, 4).refuses("frame_step is 0")
    Op("MelWeightMatrix", 8, 16, 8000, 0.0, 9000.0).refuses("upper_edge_hertz", "9000")


def test_stft_takes_a_real_signal_without_its_last_axis():
    x = random(2, 20)
    spectra = np.fft.rfft(np.stack([x[:, start : start + 8] for start in (0, 5, 10)], 1).astype(float))
    Op("STFT", x, 5, None, 8).check(np.stack([spectra.real, spectra.imag], -1))


def test_stft_without_a_window_or_a_length_has_one_frame():
    x = random(2, 9, 1)
    spectra = np.fft.rfft(x.swapaxes(1, 2).astype(float))
    Op("STFT", x, 2).check(np.stack([spectra.real, spectra.imag], -1))
