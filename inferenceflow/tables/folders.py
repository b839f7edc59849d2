"""Images and PDFs as the rows of a table, and the files of the client's own machine.

The server never uses `LocalFiles` or `open_folder`, since they open any path that they are given.
"""

import os
import unicodedata
from collections.abc import Collection, Iterable, Iterator
from functools import partial
from pathlib import Path, PurePosixPath

from inferenceflow.tables.errors import TableError
from inferenceflow.tables.images import (
    Files,
    ImageFile,
    UnsendableError,
    check_size,
    has_image_suffix,
)
from inferenceflow.tables.table import Row, Table, Warn

_SYSTEM_NAMES = ("__macosx", "thumbs.db", "desktop.ini")


class FileList(Table):
    """A row for each image or PDF, in the order of their names."""

    format = "csv"
    columns = ["file"]
    image_columns = (0,)

    def __init__(self, names: Iterable[str], files: Files, warn: Warn) -> None:
        visible = sorted(name for name in names if not is_hidden(name))
        self.files, self._names = files, list(filter(has_image_suffix, visible))
        if not self._names:
            raise TableError("It holds no image or PDF.")
        if others := [name for name in visible if not has_image_suffix(name)]:
            more = f" and {len(others) - 3:,} more" if others[3:] else ""
            warn(f"Left out, as neither images nor PDFs: {', '.join(others[:3])}{more}")

    def rows(self, only: Collection[int] | None = None) -> Iterator[Row]:
        # The first is row 2, as it will be in the results, below their header.
        return (Row(number, [name]) for number, name in enumerate(self._names, 2))


class OneFile(Files):
    def __init__(self, path: Path) -> None:
        self._path = path

    def find(self, name: str) -> ImageFile:
        check_size(name, self._path.stat().st_size)
        return ImageFile(name, self._path.read_bytes)


class LocalFiles(Files):
    def __init__(self, *folders: Path) -> None:
        """A relative name is looked for in each of `folders`, in turn."""
        self._folders = folders

    def find(self, name: str) -> ImageFile:
        names = [f"{Path.home()}{n[1:]}" if n.startswith("~/") else n for n in spellings(name)]
        paths = (folder / each for folder in self._folders for each in names)
        path = next(filter(os.path.isfile, paths), None)
        if path is None:
            return super().find(name)
        if not os.access(path, os.R_OK):
            raise UnsendableError(f"you may not read {name!r}")
        check_size(name, path.stat().st_size)
        return ImageFile(name.strip(), partial(_read, path))


def open_folder(folder: Path, warn: Warn) -> FileList:
    def refuse(error: OSError) -> None:
        raise TableError(f"{error.filename} cannot be read: {error.strerror}.")

    names: list[str] = []
    for parent, subfolders, files in os.walk(folder, onerror=refuse):
        subfolders[:] = [name for name in subfolders if not is_hidden(name)]
        links = [name for name in subfolders if Path(parent, name).is_symlink()]
        names += [Path(parent, name).relative_to(folder).as_posix() for name in files + links]
    return FileList(names, LocalFiles(folder), warn)


def spellings(name: str) -> list[str]:
    """Return the name as it is, and without what Windows, macOS and spreadsheets do to names."""
    plain = name.strip().replace("\\", "/")
    return [name, unicodedata.normalize("NFC", plain), unicodedata.normalize("NFD", plain)]


def is_hidden(name: str) -> bool:
    parts = PurePosixPath(name.lower()).parts
    return any(part.startswith(".") or part in _SYSTEM_NAMES for part in parts)


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise TableError(f"{path} cannot be read: {error.strerror}.") from error
