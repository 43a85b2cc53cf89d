"""Downloads and unpacks official archives. A file appears only once it is complete and verified."""

import hashlib
import http.client
import shutil
import tarfile
import tempfile
import urllib.request
import zipfile
from dataclasses import dataclass
from pathlib import Path

from tqdm import tqdm

from nc_extension.errors import NO_ROOM, InputError
from nc_extension.files import atomic, locked, writing


@dataclass(frozen=True)
class Archive:
    url: str
    md5: str
    unpacks_to: str | None = None
    """The folder that the archive contains, or None for a file that is read without unpacking."""

    @property
    def name(self) -> str:
        return self.url.rsplit("/", 1)[-1]


def provide(archives: tuple[Archive, ...], folder: Path) -> None:
    """Download and unpack what `folder` lacks. If several runs ask at once, the others wait."""
    folder.mkdir(parents=True, exist_ok=True)
    with locked(folder / ".lock"):
        for archive in archives:
            if archive.unpacks_to and (folder / archive.unpacks_to).exists():
                continue
            path = folder / archive.name
            if not path.exists():
                _download(archive, path)
            elif _md5(path) != archive.md5:
                raise InputError(f"{path} has the wrong checksum; delete it to download it again")
            if archive.unpacks_to:
                with writing(folder / archive.unpacks_to):
                    _unpack(path, archive.unpacks_to)


def _md5(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()


def _download(archive: Archive, path: Path) -> None:
    remedy = f"put the file in {path.parent}, or point --data_root at the data"
    request = urllib.request.Request(archive.url, headers={"User-Agent": "nc-extension"})
    digest = hashlib.md5(usedforsecurity=False)
    try:
        with urllib.request.urlopen(request, timeout=60) as response, atomic(path) as file:
            size = int(response.headers.get("Content-Length", 0)) or None
            with tqdm(desc=archive.name, total=size, unit="B", unit_scale=True, leave=False) as bar:
                while block := response.read(2**20):
                    file.write(block)
                    digest.update(block)
                    bar.update(len(block))
            if digest.hexdigest() != archive.md5:
                raise InputError(
                    f"{archive.url} arrived with the wrong checksum; retry, or {remedy}"
                )
    except (OSError, http.client.HTTPException) as error:
        if isinstance(error, OSError) and error.errno in NO_ROOM:
            raise
        raise InputError(f"could not download {archive.url} ({error}); {remedy}") from error


def _unpack(path: Path, inner: str) -> None:
    for stale in path.parent.glob(".unpack-*"):  # left by a killed run
        shutil.rmtree(stale)
    with tempfile.TemporaryDirectory(prefix=".unpack-", dir=path.parent) as scratch:
        if path.suffix == ".zip":
            with zipfile.ZipFile(path) as zipped:
                zipped.extractall(scratch)
        else:
            with tarfile.open(path) as tar:
                tar.extraction_filter = getattr(tarfile, "data_filter", None)  # from Python 3.11.4
                tar.extractall(scratch)
        Path(scratch, inner).rename(path.parent / inner)
