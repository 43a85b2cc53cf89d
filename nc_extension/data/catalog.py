"""The datasets by name: where each is found or fetched, and how it is normalised."""

import os
import pickle
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from nc_extension.config import Settings
from nc_extension.config.data_kind import holds_features
from nc_extension.config.identity import file_digest
from nc_extension.data import official
from nc_extension.data.arrays import read_arrays
from nc_extension.data.cache import cached
from nc_extension.data.decode import Listing
from nc_extension.data.download import Archive, provide
from nc_extension.data.embeddings import read_embeddings
from nc_extension.data.folder import contents, has_splits, list_folder, unwrapped
from nc_extension.data.images import Images
from nc_extension.data.pixels import FLATTENED
from nc_extension.data.preprocess import Recipe
from nc_extension.errors import InputError, warn
from nc_extension.files import remembered


@dataclass(frozen=True)
class Benchmark:
    """How to download, read and preprocess one of the named datasets."""

    readers: tuple[Callable[[Path, Path], Images | None], ...]
    archives: tuple[Archive, ...]
    side: int
    recipe: Recipe
    elsewhere: str
    """Where Mammoth or torchvision keep it, under their own data folder."""
    from_folders: Callable[[Listing], Listing] | None = None
    """A function that makes a copy stored as class folders match the official files."""
    digest: str | None = None
    """The `content_digest` of an unaltered copy, where it is known."""


_FASHION = "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com"

BENCHMARKS = {
    "cifar100": Benchmark(
        (official.cifar100,),
        (
            Archive(
                "https://www.cs.toronto.edu/~kriz/cifar-100-python.tar.gz",
                "eb9058c3a382ffc7106e4002c42a8d85",
                "cifar-100-python",
            ),
        ),
        32,
        Recipe((0.5071, 0.4867, 0.4408), (0.2675, 0.2565, 0.2761), crop=(32, 32), padding=4),
        "CIFAR100",
        digest="3c2835ee45775aa9",
    ),
    "tiny-imagenet": Benchmark(
        (official.tiny_imagenet, official.tiny_imagenet_mammoth),
        (
            Archive(
                "http://cs231n.stanford.edu/tiny-imagenet-200.zip",
                "90528d7ca1a48142e341f4ef8d21d0de",
                "tiny-imagenet-200",
            ),
        ),
        64,
        Recipe((0.4802, 0.4480, 0.3975), (0.2770, 0.2691, 0.2821), crop=(64, 64), padding=4),
        "TINYIMG",
    ),
    "cub200": Benchmark(
        (official.cub200, official.cub200_mammoth),
        (
            Archive(
                "https://data.caltech.edu/records/65de6-vp158/files/CUB_200_2011.tgz",
                "97eceeb196236b17998738112f37df78",
                "CUB_200_2011",
            ),
        ),
        official.CUB_SIDE,
        Recipe((0.485, 0.456, 0.406), (0.229, 0.224, 0.225), crop=(224, 224)),
        "CUB200",
    ),
    "fashion-mnist": Benchmark(
        (official.fashion_mnist,),
        (
            Archive(f"{_FASHION}/train-images-idx3-ubyte.gz", "8d4fb7e6c68d591d4c3dfef9ec88bf0d"),
            Archive(f"{_FASHION}/train-labels-idx1-ubyte.gz", "25c81989df183df01b3e8a0aad5dffbe"),
            Archive(f"{_FASHION}/t10k-images-idx3-ubyte.gz", "bef4ecab320f06d8554ea6380940ec79"),
            Archive(f"{_FASHION}/t10k-labels-idx1-ubyte.gz", "bb300cfdad3c16e7a12a480ee83cd310"),
        ),
        28,
        Recipe((0.0,), (1.0,), crop=(28, 28), padding=2),
        "FashionMNIST/raw",
        official.as_fashion_mnist,
        digest="80bee26c08bcf5f0",
    ),
}


def load_dataset(settings: Settings) -> tuple[Images, Recipe]:
    """Return the run's images and their preprocessing, downloading the images if needed."""
    if settings.dataset == "digits":
        return official.digits(), Recipe((0.0,), (1.0,), crop=(8, 8), padding=1)
    if settings.dataset not in BENCHMARKS and settings.data_path is None:
        raise InputError(
            f"{settings.dataset} is one of Mammoth's own datasets; run it with mammoth/main.py"
        )
    images, recipe = find_dataset(settings) or _download(settings.dataset, data_root(settings))
    if flattened := [note for note in images.notes if note.startswith(FLATTENED)]:
        raise InputError(f"{settings.data_path or settings.dataset} can't be used. {flattened[0]}")
    for note in images.notes:
        warn(note)
    return images, recipe


def find_dataset(settings: Settings) -> tuple[Images, Recipe] | None:
    """Return the run's images and preprocessing from local files, or None if there are none."""
    if settings.data_path is not None:
        return _custom(Path(settings.data_path), data_root(settings), settings.image_size)
    if settings.dataset in BENCHMARKS:
        return _benchmark(settings.dataset, data_root(settings))
    return None


def find_images(settings: Settings) -> Images | None:
    """Return `find_dataset`'s images alone. If they are cached, this reads no pixel."""
    if settings.data_path is not None:
        return _own(Path(settings.data_path), data_root(settings), settings.image_size)
    found = find_dataset(settings)
    return found[0] if found else None


def find_digest(settings: Settings) -> str | None:
    images = find_images(settings)
    return images.digest if images else None


def source_folders(settings: Settings) -> list[Path]:
    """Return the folders from which the run's images may be read."""
    if settings.data_path is not None:
        return [Path(settings.data_path)]
    root = data_root(settings)
    return [root / settings.dataset, root / BENCHMARKS[settings.dataset].elsewhere]


def data_root(settings: Settings) -> Path:
    return Path(settings.data_root or os.environ.get("NC_DATA_ROOT") or "data").expanduser()


@remembered
def _benchmark(name: str, root: Path) -> tuple[Images, Recipe] | None:
    benchmark = BENCHMARKS[name]
    images = _find(benchmark, root / name, root)
    images = images or _find(benchmark, root / benchmark.elsewhere, root)
    return (images, benchmark.recipe) if images else None


def _download(name: str, root: Path) -> tuple[Images, Recipe]:
    benchmark, folder = BENCHMARKS[name], root / name
    if _holds_only(folder, benchmark.archives):
        provide(benchmark.archives, folder)
        if images := _find(benchmark, folder, root):
            return images, benchmark.recipe
    raise InputError(
        f"{folder} holds neither the official layout nor train/<class>/ and test/<class>/, but "
        f"{contents(folder)}; arrange it in one of those layouts, or move the folder away so that "
        "the dataset is downloaded"
    )


def _find(benchmark: Benchmark, folder: Path, root: Path) -> Images | None:
    inner = [folder / archive.unpacks_to for archive in benchmark.archives if archive.unpacks_to]
    for outer in filter(Path.is_dir, [*inner, folder]):
        if images := _official(benchmark, outer, root):
            return images
        place = unwrapped(outer)
        if images := _official(benchmark, place, root):
            return images
        if has_splits(place):
            listing = list_folder(place)
            listing = benchmark.from_folders(listing) if benchmark.from_folders else listing
            return listing.load(root, benchmark.side)
    return None


def _official(benchmark: Benchmark, place: Path, root: Path) -> Images | None:
    try:
        return next(filter(None, (read(place, root) for read in benchmark.readers)), None)
    except InputError:
        raise
    except _DAMAGE as error:
        raise InputError(
            f"the data in {place} is damaged ({error!r}); replace it with a fresh copy"
        ) from error


_DAMAGE = (EOFError, LookupError, ValueError, FileNotFoundError, pickle.PickleError, zlib.error)


def _holds_only(folder: Path, archives: tuple[Archive, ...]) -> bool:
    """Tell whether the folder holds only our archives, so a download mixes with no user's files."""
    ours = {name for archive in archives for name in (archive.name, archive.unpacks_to)}
    return all(path.name in ours for path in folder.glob("[!.]*"))


@remembered
def _own(path: Path, root: Path, side: int | None) -> Images:
    if holds_features(path):
        return read_embeddings(path)
    if path.is_dir():
        return list_folder(path).load(root, side)
    if path.is_file():
        return cached(root, [], file_digest(path), lambda: read_arrays(path))
    raise InputError(f"--data_path {path} does not exist; check the path")


@remembered
def _custom(path: Path, root: Path, side: int | None) -> tuple[Images, Recipe]:
    images = _own(path, root, side)
    if holds_features(path):
        return images, Recipe.of_features(images.train_images.shape[2])
    n, height, width, channels = images.train_images.shape
    stride = max(1, n * height * width // 2**22)  # four million pixels are plenty
    pixels = images.train_images[::stride].reshape(-1, channels) / 255
    mean, std = pixels.mean(0), np.maximum(pixels.std(0), 1 / 255)
    padding = min(height, width) // 8
    return images, Recipe(tuple(mean.tolist()), tuple(std.tolist()), (height, width), padding)
