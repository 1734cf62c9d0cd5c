"""Images beside Pillow, and sound beside libsndfile's own reading and a formula."""

import struct
import zlib

import numpy as np
import pytest
import soundfile
from PIL import Image, ImageOps

from support.tables import Echo, write_csv

SIZE = (12, 20)


def photo(height, width):
    """Smooth, and different in each corner and channel."""
    coarse = np.random.default_rng(0).integers(0, 256, (4, 5, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.BICUBIC)


def pillows(file):
    with Image.open(file) as image:
        upright = ImageOps.exif_transpose(image).convert("RGB")
    return np.asarray(upright.resize(SIZE[::-1], Image.BILINEAR)).transpose(2, 0, 1) / 255


@pytest.fixture
def images(tmp_path):
    (tmp_path / "all/a").mkdir(parents=True)
    return Echo(
        tmp_path, {"x": "float[N, 3, H, W]"}, arrays={"x": {"type": "image", "column": "file", "size": [*SIZE]}}
    )


def test_images_are_pillows(images):
    folder = images.folder / "all/a"
    for mode in ("1", "L", "LA", "P", "RGB", "RGBA"):
        photo(31, 45).convert(mode).save(folder / f"{mode}.png")
    for mode in ("L", "RGB", "CMYK"):
        photo(31, 45).convert(mode).save(folder / f"{mode}.JPG", progressive=mode == "RGB")
    photo(5, 7).save(folder / "small.png")
    photo(30, 40).save(folder / "misnamed.jpg", format="png")
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[0x112] = orientation
        photo(33, 21).save(folder / f"turned{orientation}.jpeg", exif=exif)
    photo(301, 403).save(folder / "large.jpg")
    files = sorted(folder.iterdir())
    (folder / ".DS_Store").write_text("litter")

    for file, found in zip(files, images.arrays("all")["x"], strict=True):
        # Pillow rounds to bytes after each axis. A large JPEG shrinks as it is decoded.
        levels = 4 if file.name == "large.jpg" else 1.1
        assert np.abs(found - pillows(file)).max() * 255 < levels, file.name


def test_a_table_names_files_and_channels_are_normalized(images):
    photo(*SIZE).save(images.folder / "all/a/1.png")
    write_csv(images.folder / "all/t.csv", [["file"], ["a\\1.png"]])
    (found,) = images.arrays("all/t.csv", "data.arrays.x.mean=[0.1, 0.2, 0.3]", "data.arrays.x.std=0.5")["x"]
    expected = (pillows(images.folder / "all/a/1.png") - np.reshape([0.1, 0.2, 0.3], (3, 1, 1))) / 0.5
    np.testing.assert_allclose(found, expected, atol=1e-6)
    write_csv(images.folder / "all/t.csv", [["file"], ["a/1.png"], ["a/2.png"]])
    assert "t.csv:3: column 'file': there is no file all/a/2.png" in images.error("all/t.csv")


@pytest.mark.parametrize("name", ["cut.png", "cut.jpg"])
def test_a_damaged_image_is_named(images, name):
    file = images.folder / "all/a" / name
    photo(200, 200).save(file)
    file.write_bytes(file.read_bytes()[:1500])
    error = images.error("all")
    assert name in error and "is damaged" in error
    file.write_text("<html>")
    assert f"{name}: it is neither a JPEG nor a PNG" in images.error("all")


def test_a_huge_image_is_refused_by_its_header(images):
    header = b"IHDR" + struct.pack(">IIBBBBB", 100_000, 100_000, 8, 2, 0, 0, 0)
    png = b"\x89PNG\r\n\x1a\n" + struct.pack(">I", 13) + header + struct.pack(">I", zlib.crc32(header))
    (images.folder / "all/a/huge.png").write_bytes(png)
    assert "100000 x 100000 pixels, which is more than the limit" in images.error("all")


def test_sound_is_mixed_resampled_and_padded(tmp_path):
    recipe = {"type": "audio", "column": "file", "rate": 16000, "lengths": "n", "mask": "m", "max_length": 3000}
    echo = Echo(tmp_path, {"x": "float[N, T]", "n": "int32[N]", "m": "float[N, T]"}, arrays={"x": recipe})
    folder = tmp_path / "all/a"
    folder.mkdir(parents=True)

    def tone(rate, seconds):
        return 0.5 * np.sin(2 * np.pi * 440 * np.arange(round(rate * seconds)) / rate)

    soundfile.write(folder / "1.wav", np.stack([tone(16000, 0.1), np.zeros(1600)], axis=1), 16000)
    soundfile.write(folder / "2.flac", tone(44100, 0.5), 44100)
    soundfile.write(folder / "3.wav", tone(8000, 0.125), 8000, subtype="FLOAT")
    found = echo.arrays("all")
    assert found["n"].tolist() == found["m"].sum(axis=1).tolist() == [1600, 3000, 2000]
    assert not (found["x"] * (1 - found["m"])).any()
    np.testing.assert_allclose(found["x"][0, :1600], soundfile.read(folder / "1.wav")[0].mean(axis=1), atol=1e-7)
    # The filter rings where a tone starts and ends, but not where it is only cut.
    np.testing.assert_allclose(found["x"][1, 300:], tone(16000, 1)[300:3000], atol=1e-3)
    np.testing.assert_allclose(found["x"][2, 300:1700], tone(16000, 1)[300:1700], atol=1e-3)

    (folder / "4.wav").write_text("no sound")
    assert "4.wav: it is no WAV or FLAC file" in echo.error("all")
