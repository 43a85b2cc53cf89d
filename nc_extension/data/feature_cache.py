"""A frozen backbone's features, computed once for each image and kept in shards.

A folder holds what one backbone gives with one set of weights and one preprocessing. Within it,
an image is found by a digest of its pixels. So any class order, subset or holdout reuses the
features, and an image that has changed is computed anew.
"""

import hashlib
import io
import lzma
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from nc_extension.errors import warn
from nc_extension.files import atomic, locked
from nc_extension.inputs.stream import Split

SHARD = 256
"""The number of images per shard. A killed run loses the work on at most this many."""

_OF_DAMAGE = (
    *(zipfile.BadZipFile, zlib.error, lzma.LZMAError),
    *(EOFError, KeyError, OSError, RuntimeError, ValueError),
)
"""A damaged zip directory can claim any offset, version, compression or encryption."""

Extract = Callable[[Tensor], Tensor]
"""A function from (n, H, W, C) pixels to (n, d) features."""


def cached_features(folder: Path, splits: list[Split], extract: Extract) -> list[Tensor]:
    """Return each split's (n, d) features. Only images that `folder` lacks are extracted."""
    digests = [_digests(split) for split in splits]
    wanted = {digest for of_split in digests for digest in of_split}
    found = _read(folder, wanted)
    if len(found) < len(wanted):
        with ExitStack() as stack:
            is_writable = _claim(folder, stack)
            found |= _read(folder, wanted - found.keys())  # what another run has added meanwhile
            for images, features in _extract_missing(splits, digests, set(found), extract):
                if is_writable:
                    _write(folder, images, features)
                found.update(zip(images, features, strict=True))
    return [torch.from_numpy(np.stack([found[digest] for digest in own])) for own in digests]


def _digests(split: Split) -> list[bytes]:
    digests = []
    for images in split.batches(torch.arange(len(split)), SHARD):
        for image in images.cpu().contiguous().numpy():
            digests.append(hashlib.sha256(image).hexdigest()[:32].encode())
    return digests


def _claim(folder: Path, stack: ExitStack) -> bool:
    """Become the folder's only writer, so that the runs of a sweep don't repeat the work."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        waiting = f"Waiting for another run, which is computing the features in {folder}."
        stack.enter_context(locked(folder / ".lock", waiting))
    except OSError as error:
        warn(f"Can't cache features in {folder} ({error}), so every run will compute them.")
        return False
    return True


def _extract_missing(
    splits: list[Split], digests: list[list[bytes]], done: set[bytes], extract: Extract
) -> Iterator[tuple[list[bytes], np.ndarray]]:
    """Yield one shard at a time: its images' digests, and their features."""
    n_images = len({digest for of_split in digests for digest in of_split})
    with tqdm(desc="Features", total=n_images, initial=len(done), unit=" images") as progress:
        for split, own in zip(splits, digests, strict=True):
            missing = {digest: sample for sample, digest in enumerate(own) if digest not in done}
            done.update(missing)
            samples = [*missing.values()]
            for start in range(0, len(samples), SHARD):
                shard = samples[start : start + SHARD]
                features = extract(split.images(torch.tensor(shard)))
                yield [own[sample] for sample in shard], features.numpy()
                progress.update(len(shard))


def _write(folder: Path, images: list[bytes], features: np.ndarray) -> None:
    name = hashlib.sha256(b"".join(images)).hexdigest()[:16]
    with suppress(FileNotFoundError):  # the cache may be deleted at any moment
        folder.mkdir(parents=True, exist_ok=True)
        with atomic(folder / f"{name}.npz") as file:
            np.savez(file, images=np.array(images), features=features)


def _read(folder: Path, wanted: set[bytes]) -> dict[bytes, np.ndarray]:
    """Find the features of those images that the shards hold. A damaged shard is deleted."""
    found: dict[bytes, np.ndarray] = {}
    for path in sorted(folder.glob("*.npz")):
        try:
            with zipfile.ZipFile(path) as shard:
                images = _array(shard, "images").tolist()
                if not wanted.isdisjoint(images):
                    rows = zip(images, _array(shard, "features"), strict=True)
                    found |= {image: row for image, row in rows if image in wanted}
        except (FileNotFoundError, PermissionError):  # it was just deleted, or is another user's
            continue
        except _OF_DAMAGE:
            warn(f"{path} is damaged, so its features are computed again if they are needed.")
            with suppress(OSError):
                path.unlink()
    return found


def _array(shard: zipfile.ZipFile, name: str) -> np.ndarray:
    """Read the member to its end, since only then is its checksum verified."""
    return np.load(io.BytesIO(shard.read(f"{name}.npy")))
