"""Decodes image files of any colour mode and orientation to 8-bit arrays of one size."""

import re
import warnings
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps
from tqdm import tqdm

from nc_extension.data.cache import cached
from nc_extension.data.images import Images
from nc_extension.data.pixels import SAMPLE_SIZE, Extent, Scale, losses, own_scale, usual_scale
from nc_extension.errors import InputError, warn
from nc_extension.inputs.limits import check_size

MAX_PIXELS = 150_000_000
"""The most pixels that one image may have. It is checked from the header, before decoding."""
MAX_DEFAULT_SIDE = 224
TOPS = {"16-bit": (1, 255, 65535), "float": (1, 255)}
"""The usual values of white in each kind of image that has more than 8 bits."""

Size = tuple[int, int]
"""An image's (width, height)."""


@dataclass(frozen=True)
class Listing:
    """A dataset as (file, label) pairs."""

    train: list[tuple[str, int]]
    test: list[tuple[str, int]]
    class_names: list[str]
    grey: bool = False
    """Whether to decode to one channel instead of three."""

    def load(self, cache_root: Path, side: int | None) -> Images:
        """Return the decoded images, from the cache if it has them."""
        files, labels = zip(*self.train, *self.test, strict=True)
        options = (side, self.grey, self.class_names, len(self.train), labels)
        return cached(cache_root, files, options, lambda: self.decode(side))

    def decode(self, side: int | None) -> Images:
        """Decode every image to `side` × `side` pixels.

        Without `side`, the size is the training set's most common one, scaled down if its longer
        side exceeds `MAX_DEFAULT_SIDE`.
        """
        files, n_train = [path for path, _ in self.train + self.test], len(self.train)
        size = (side, side) if side else _common_size(files[:n_train])
        shape = (len(files), size[1], size[0], 1 if self.grey else 3)
        check_size(int(np.prod(shape)), "the decoded images", "give a smaller --image_size")
        images = np.empty(shape, np.uint8)

        def store(row: int, image: Image.Image) -> None:
            images[row] = np.atleast_3d(fit(_opaque(image, "L" if self.grey else "RGB"), size))

        deep: dict[str, dict[int, Extent]] = defaultdict(dict)  # over 8 bits: scaled below
        for row, path in enumerate(tqdm(files, "Decoding", delay=2, leave=False, disable=None)):
            pixels = _read(path)
            if isinstance(pixels, Image.Image):
                store(row, pixels)
            else:
                deep[_kind_of(pixels)][row] = Extent.of(pixels, 16 + SAMPLE_SIZE // len(files))
        scales, notes = _scales(deep, n_train)
        for kind, rows in deep.items():
            for row in tqdm(rows, "Scaling", delay=2, leave=False, disable=None):
                store(row, _eight_bit(np.asarray(_read(files[row])), scales[kind]))
        if images[:n_train].min() == images[:n_train].max():
            notes.append("Every pixel of every training image has the same value.")
        y = np.array([label for _, label in self.train + self.test], dtype=np.int64)
        return Images(
            images[:n_train], y[:n_train], images[n_train:], y[n_train:], self.class_names, notes
        )


class ImageFiles:
    """Image files that are all checked at once, and then decoded one by one at their own sizes."""

    def __init__(self, files: list[str]) -> None:
        self._files = files
        self.marks = np.empty(len(files), np.uint32)
        """A hash of each image's pixels."""
        deep: dict[str, dict[int, Extent]] = defaultdict(dict)
        for row, path in enumerate(tqdm(files, "Checking", delay=2, leave=False, disable=None)):
            pixels = _read(path)
            self.marks[row] = zlib.crc32(pixels.tobytes())
            if not isinstance(pixels, Image.Image):
                deep[_kind_of(pixels)][row] = Extent.of(pixels, 16 + SAMPLE_SIZE // len(files))
        self._scales, notes = _scales(deep, len(files))
        for note in notes:
            warn(note)

    def __len__(self) -> int:
        return len(self._files)

    def __getitem__(self, row: int) -> Image.Image:
        pixels = _read(self._files[row])
        if not isinstance(pixels, Image.Image):
            pixels = _eight_bit(pixels, self._scales[_kind_of(pixels)])
        return _opaque(pixels, "RGB")


def _kind_of(values: np.ndarray) -> str:
    return "float" if values.dtype.kind == "f" else "16-bit"


def fit(image: Image.Image, size: Size) -> np.ndarray:
    """Scale the image until it covers `size`, and crop its centre."""
    if image.size != size:
        image = ImageOps.fit(image, size, Image.Resampling.BICUBIC)
    return np.asarray(image)


def fit_all(images: np.ndarray, size: Size) -> np.ndarray:
    """Apply `fit` to each of some (n, H, W, C) images."""
    fitted = np.empty((len(images), size[1], size[0], images.shape[3]), np.uint8)
    for row, pixels in enumerate(images):
        image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
        fitted[row] = np.atleast_3d(fit(image, size))
    return fitted


def _scales(deep: dict[str, dict[int, Extent]], n_train: int) -> tuple[dict[str, Scale], list[str]]:
    """Choose a scale for each kind of image with over 8 bits, and return any notes too.

    Each kind gets its usual scale if every kind fills that scale. Otherwise all share one scale.
    """

    def splits(rows: dict[int, Extent]) -> dict[str, Extent]:
        parts = defaultdict(list)
        for row in sorted(rows):
            parts["the training split" if row < n_train else "the test split"].append(rows[row])
        return {name: Extent.joined(extents) for name, extents in parts.items()}

    scales, notes = {}, []
    for kind, rows in deep.items():
        extents = splits(rows)
        if scale := usual_scale(next(iter(extents.values())), TOPS[kind]):
            scales[kind] = scale
            notes += losses(scale, extents)
    if len(scales) == len(deep):
        return scales, notes
    extents = splits({row: extent for rows in deep.values() for row, extent in rows.items()})
    scale, note = own_scale(next(iter(extents.values())), f"the {' and '.join(deep)} images")
    return dict.fromkeys(deep, scale), [note, *losses(scale, extents)]


def _read(path: str) -> Image.Image | np.ndarray:
    """Return the upright image, or an array of its values if they have more than 8 bits."""
    with _opened(path) as image:
        tags = getattr(image, "tag_v2", {})
        planes = tags.get(ExifTags.Base.PlanarConfiguration) == 2 and len(image.getbands()) > 1
        if planes and max(tags.get(ExifTags.Base.BitsPerSample, [8])) > 8:  # Pillow garbles them
            raise InputError(f"{path} has 16-bit colour in separate planes; save it interleaved")
        deep_colour = any(_other_byte(tile.args) != tile.args for tile in image.tile)
        upright = ImageOps.exif_transpose(image)
    assert upright is not None
    if deep_colour:  # Pillow keeps only high bytes. Reversing the byte order gives the low ones.
        with _opened(path) as image:
            image.tile = [tile._replace(args=_other_byte(tile.args)) for tile in image.tile]
            low = np.asarray(ImageOps.exif_transpose(image))
        return np.asarray(upright).astype(np.uint16) * 256 + low
    if not upright.mode.startswith(("I", "F")):
        return upright
    if not np.isfinite(values := np.asarray(upright)).all():
        raise InputError(
            f"{path} holds NaN or infinite values; replace those values, or remove the file"
        )
    return values


def _other_byte(decoder_args: Any) -> Any:
    """Return a Pillow decoder's arguments, with the byte order of 16-bit colour reversed."""
    if isinstance(decoder_args, tuple) and decoder_args:
        return (_other_byte(decoder_args[0]), *decoder_args[1:])
    if isinstance(decoder_args, str) and re.fullmatch("RGB[AX]?;16[BLN]", decoder_args):
        return decoder_args[:-1] + ("L" if decoder_args.endswith("B") else "B")
    return decoder_args


def _eight_bit(values: np.ndarray, scale: Scale) -> Image.Image:
    pixels = scale.to_bytes(values)
    if values.ndim == 3:  # opacity has no scale, and full-range colour is Pillow's high byte
        unscaled = slice(0 if scale == Scale(0, 65535) else 3, None)
        pixels[..., unscaled] = values[..., unscaled] >> 8
    return Image.fromarray(pixels)


def _opaque(image: Image.Image, mode: str) -> Image.Image:
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert(mode)


def _common_size(paths: list[str]) -> Size:
    sizes: Counter[Size] = Counter()
    for path in paths:
        with _opened(path) as image:
            sizes[_upright_size(image)] += 1
    width, height = sizes.most_common(1)[0][0]
    scale = min(1, MAX_DEFAULT_SIDE / max(width, height))
    return max(1, round(width * scale)), max(1, round(height * scale))


def _upright_size(image: Image.Image) -> Size:
    """Return the size as displayed. Pillow gives that for a TIFF, and else the size as stored."""
    on_its_side = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
    return (image.height, image.width) if on_its_side and image.format != "TIFF" else image.size


@contextmanager
def _opened(path: str) -> Iterator[ImageFile.ImageFile]:
    too_large = InputError(f"{path} has over {MAX_PIXELS // 10**6} megapixels; scale it down")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)
            # Given a path, Pillow maps the file into memory, and scrambles a rotated TIFF.
            with Path(path).open("rb") as file, Image.open(file) as image:
                if image.width * image.height > MAX_PIXELS:
                    raise too_large
                yield image
    except InputError:
        raise
    except Image.DecompressionBombError as error:
        raise too_large from error
    except (OSError, SyntaxError, ValueError, EOFError) as error:  # Pillow raises all of these
        raise InputError(
            f"{path} is not a readable image ({error}); replace or remove the file"
        ) from error
