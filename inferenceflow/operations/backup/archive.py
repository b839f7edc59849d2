"""The backup's format: a ZIP file, so that every member has a checksum and any tool opens it."""

import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path, PurePosixPath

import msgspec

from billing.errors import DomainError

FORMAT = 1
MANIFEST = "manifest.json"
DATABASE = "database.dump"  # In pg_dump's custom format.
FILES = "files/"
SECRETS = "secrets/"


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    release: str
    taken_at: datetime
    postgres_major: int
    migrations: list[tuple[str, str]]
    files: list[str]  # Storage names.
    lost_files: list[str]  # The database names these, but their bytes were gone.
    secrets: list[str]  # File names of the local stack's secrets.


class _Format(msgspec.Struct):
    format: int


@contextmanager
def open_archive(path: Path) -> Iterator[tuple[zipfile.ZipFile, Manifest]]:
    """Open a backup, after verifying its manifest, its member names and every checksum."""
    try:
        archive = zipfile.ZipFile(path)
        manifest = _check(archive)
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise DomainError(f"{path} cannot be read ({error.strerror}).") from error
    except (zipfile.BadZipFile, zlib.error, *_CORRUPTION_ERRORS) as error:
        raise DomainError(
            f"{path} is damaged, or was not written by `inferenceflow backup`."
        ) from error
    with archive:
        yield archive, manifest


# What zipfile and msgspec raise, besides their own errors, depends on which bytes are wrong.
_CORRUPTION_ERRORS = (EOFError, KeyError, OSError, RuntimeError, ValueError, msgspec.DecodeError)


def _check(archive: zipfile.ZipFile) -> Manifest:
    text = archive.read(MANIFEST)
    if msgspec.json.decode(text, type=_Format).format > FORMAT:
        raise DomainError("A later release wrote this backup: restore it with that release.")
    manifest = msgspec.json.decode(text, type=Manifest)
    names = [DATABASE, *(FILES + name for name in manifest.files)]
    for name in (*names, *(SECRETS + name for name in manifest.secrets)):
        if ".." in PurePosixPath(archive.getinfo(name).filename).parts or "//" in name:
            raise ValueError("a name leads out of its folder")
    if archive.testzip():
        raise ValueError("a checksum is wrong")
    return manifest
