"""Pixels of any depth and range give the same images as their 8-bit copy, or a message."""

import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import noise, save_image
from PIL import ExifTags, Image

from nc_extension import InputError
from nc_extension.config import resolve
from nc_extension.data.catalog import load_dataset
from nc_extension.data.preprocess import Preprocess, Recipe


def load(path):
    return load_dataset(resolve(data_path=str(path)))[0]


def pictures(seed, *channels):
    """Make eight images with only the first bright, so the others span a narrower range."""
    images = noise(8, 6, 6, *channels, seed=seed) // 4
    images[0, 0, 0], images[0, 0, 1] = 0, 255
    return images


def as_folder(name, images, suffix, save=save_image):
    for index, image in enumerate(images):
        split = "train" if index < 4 else "test"
        save(Path(name, split, f"c{index % 4 // 2}", f"{index}.{suffix}"), image)
    return load(name)


def as_npz(train, test):
    np.savez("set.npz", x_train=train, y_train=[0, 0, 1, 1], x_test=test, y_test=[0, 0, 1, 1])
    return load("set.npz")


def save_48_bit_png(path, pixels):
    """Write a PNG with 16 bits per colour channel, which Pillow can't do."""

    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels)
    header = b"IHDR" + struct.pack(">IIBBBBB", pixels.shape[1], len(pixels), 16, 2, 0, 0, 0)
    path.parent.mkdir(parents=True, exist_ok=True)
    body = b"".join(map(chunk, (header, b"IDAT" + zlib.compress(rows), b"IEND")))
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + body)


def every(images):
    return np.concatenate([images.train_images, images.test_images])


@pytest.mark.parametrize(
    ("suffix", "dtype", "gain", "offset"),
    [
        ("png", np.uint16, 1, 0),
        ("png", np.uint16, 16, 0),
        ("png", np.uint16, 257, 0),
        ("png", np.uint16, 3, 30_000),
        ("tif", np.int32, 1000, -5000),
        ("tif", np.float32, 20, 0),
        ("tif", np.float32, 1, 0),
        ("tif", np.float32, 1 / 255, 0),
        ("tif", np.float32, 1e-6, 0),
        ("tif", np.float32, 8, -1024),
    ],
)
def test_deep_images_equal_their_8_bit_copies(suffix, dtype, gain, offset):
    clean = pictures(0)
    deep = as_folder("deep", (clean.astype(float) * gain + offset).astype(dtype), suffix)
    assert np.array_equal(every(deep)[..., 0], clean)
    assert deep.digest == as_folder("clean", clean, "png").digest


@pytest.mark.parametrize("gain", [1, 16, 257])
def test_16_bit_colour(gain):
    clean = pictures(1, 3)
    deep = as_folder("deep", clean.astype(int) * gain, "png", save_48_bit_png)
    assert np.array_equal(every(deep), clean)


@pytest.mark.parametrize("seed", range(20))
def test_an_array_under_any_gain_and_offset_equals_the_clean_one(seed):
    rng, clean = np.random.default_rng(seed), pictures(seed, 3)
    gain = 10 ** rng.choice([rng.uniform(-12, -3.1), rng.uniform(0.1, 12)])
    values = (clean + rng.choice([0, -128, -1000])) * gain
    assert np.array_equal(every(as_npz(values[:4], values[4:])), clean)


def test_floats_up_to_a_thousandth_equal_the_same_times_1000_and_each_load_says_so():
    values = pictures(2) / 255_000
    small, again = (as_npz(values[:4], values[4:]) for _ in range(2))
    assert small.digest == as_npz(1000 * values[:4], 1000 * values[4:]).digest
    assert small.notes == again.notes
    assert "x_train span 0 to 0.001" in small.notes[0]


def test_dark_8_bit_images_are_not_stretched():
    dark = noise(8, 6, 6) // 8
    for values in (dark / 255, dark.astype(int)):
        images = as_npz(values[:4], values[4:])
        assert (np.array_equal(every(images)[..., 0], dark), images.notes) == (True, [])


def test_what_8_bits_lose_is_said():
    values = noise(8, 20, 20) / 255
    assert "of x_test lie outside 0 to 1" in as_npz(values[:4], 1.5 * values[4:]).notes[0]


def test_images_that_an_outlier_flattens_are_refused(cli):
    x, y = noise(4, 20, 20) / 255, [0, 0, 1, 1]
    x[:, 0, 0] = -9999
    np.savez("spiked.npz", x_train=x, y_train=y, x_test=x, y_test=y)
    result = cli("train", "--data_path=spiked.npz", "--n_tasks=1", "--n_iters=1")
    assert (result.status, result.err.count("\n"), "Clip any outliers" in result.err) == (
        2,
        1,
        True,
    )


@pytest.mark.parametrize("gain", [1 / 255, 255])
def test_splits_on_different_scales_are_refused(gain):
    values = noise(8, 6, 6).astype(np.float32) * 3.3
    values[4:] *= gain
    with pytest.raises(InputError, match=r"x_test spans .* put both splits on the same scale"):
        as_npz(values[:4], values[4:])
    with pytest.raises(
        InputError, match=r"the test split spans .* put both splits on the same scale"
    ):
        as_folder("set", values, "tif")


def test_nan_in_an_image_is_refused_by_name():
    values = pictures(0).astype(np.float32)
    values[5, 2, 2] = np.nan
    with pytest.raises(InputError, match=r"5\.tif holds NaN"):
        as_folder("set", values, "tif")


def test_16_bit_colour_in_separate_planes_is_refused():
    def save_planar(path, pixels):
        """Only the header is read, so an 8-bit file's is rewritten."""
        save_image(path, pixels)
        planes = struct.pack("<HHI", 284, 3, 1)
        content = path.read_bytes().replace(planes + b"\1", planes + b"\2")
        path.write_bytes(
            content.replace(struct.pack("<3H", 8, 8, 8), struct.pack("<3H", *[16] * 3))
        )

    with pytest.raises(InputError, match=r"0\.tif has 16-bit colour in separate planes"):
        as_folder("set", pictures(0, 3), "tif", save_planar)


STORED_AS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_270,
}
"""For each value of the Orientation tag, what a writer does to the upright picture."""


@pytest.mark.parametrize("compression", ["raw", "tiff_lzw"])
@pytest.mark.parametrize("kind", ["grey", "colour", "with opacity", "16-bit"])
def test_a_turned_tiff_gives_the_pixels_of_its_upright_png(kind, compression):
    channels = {"colour": [3], "with opacity": [4]}.get(kind, [])
    for orientation, turn in STORED_AS.items():
        pixels = noise(6, 10, *channels, seed=orientation)
        image = Image.fromarray(pixels * np.uint16(257) if kind == "16-bit" else pixels)
        tags = Image.Exif()
        tags[ExifTags.Base.Orientation] = orientation
        for split in ("train", "test"):
            name = f"{split}/{orientation % 2}/{orientation}"
            save_image(Path(f"png/{name}.png"), image)
            turned = image.transpose(turn)
            save_image(Path(f"tif/{name}.tif"), turned, exif=tags, compression=compression)
    assert load("tif").train_images.shape == (7, 6, 10, 3)
    assert np.array_equal(load("tif").train_images, load("png").train_images)


@pytest.mark.parametrize("channels", [1, 3])
def test_a_large_batch_is_normalised_to_the_same_bits_as_each_image(channels):
    recipe = Recipe((0.49, 0.48, 0.44), (0.25, 0.24, 0.26), (7, 9))
    pixels = np.random.default_rng(0).integers(256, size=(40, 7, 9, channels), dtype=np.uint8)
    images, preprocess = torch.from_numpy(pixels), Preprocess(recipe)
    each = torch.cat([preprocess(image) for image in images.split(1)])
    assert torch.equal(preprocess(images), each)
