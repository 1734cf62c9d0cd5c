"""ImageDecoder beside Pillow."""

import contextlib
import io
import struct

import numpy as np
import PIL.Image
import pytest

import tenon
from support import Op, random

KINDS = [
    *(("JPEG", mode, {}) for mode in ("RGB", "L", "CMYK")),
    ("JPEG", "RGB", {"progressive": True, "subsampling": 1}),
    *(("PNG", mode, {}) for mode in ("RGB", "RGBA", "L", "LA", "P", "1")),
    ("WEBP", "RGB", {}),
    ("WEBP", "RGBA", {"lossless": True, "exact": True}),
    *(("TIFF", mode, {}) for mode in ("RGB", "RGBA", "L", "P", "1")),
    ("TIFF", "RGB", {"compression": "tiff_lzw"}),
    *(("JPEG2000", mode, {}) for mode in ("RGB", "RGBA", "L")),
    ("JPEG2000", "RGB", {"no_jp2": True}),
    *(("BMP", mode, {}) for mode in ("RGB", "RGBA", "L", "P", "1")),
    *(("PPM", mode, {}) for mode in ("RGB", "L", "1")),
]


def encode(name, mode, options):
    image = PIL.Image.fromarray(random(37, 45, 4, dtype=np.uint8, low=0, high=256))
    file = io.BytesIO()
    (image if mode == "RGBA" else image.convert("RGB").convert(mode)).save(file, name, **options)
    return file.getvalue()


def decoder(data, pixel_format=None):
    return Op("ImageDecoder", np.frombuffer(data, np.uint8), pixel_format=pixel_format)


def check(data):
    image = PIL.Image.open(io.BytesIO(data)).convert("RGB")
    decoder(data).check(np.array(image))
    decoder(data, "BGR").check(np.array(image)[..., ::-1])
    decoder(data, "Grayscale").check(np.array(image.convert("L"))[..., None])


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_formats(kind):
    check(encode(*kind))


@pytest.mark.parametrize("data", [b"P1 # 7\n3 2\n101 0 1\n0", b"P2 2 1 15 3 15\n", b"P3 1 1 255 1 2 3\n"])
def test_text_formats(data):
    check(data)


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_damage_gives_an_empty_image(kind):
    data = encode(*kind)
    for length in (0, 2, 12, 30, len(data) // 2):
        assert decoder(data[:length]).run()[0].shape == (0, 0, 3)


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_changed_headers_give_an_image_or_an_error(kind):
    data = np.frombuffer(encode(*kind), np.uint8)
    session = tenon.InferenceSession(decoder(data).model)
    for position in random(20, dtype=np.int64, low=2, high=120):
        changed = data.copy()
        changed[position] ^= 1 << int(random(dtype=np.int64, low=0, high=8))
        with contextlib.suppress(tenon.Error):
            assert session.run(None, {"x0": changed})[0].shape[2] == 3


def test_the_size_is_limited():
    decoder(b"P6 20000 20000 255 ").refuses("20000 x 20000 pixels", "134217728")
    bitmap = encode("BMP", "RGB", {})
    decoder(bitmap[:18] + struct.pack("<ii", 2**31 - 1, -(2**31)) + bitmap[26:]).refuses("over the limit")
