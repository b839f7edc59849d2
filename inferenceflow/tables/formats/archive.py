"""ZIP archives of images and PDFs, perhaps with a table that names them.

A member is read from the archive by its name, and is never unpacked to a path.
"""

import contextlib
import itertools
import posixpath
import unicodedata
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import IO

from inferenceflow.tables.errors import TableError
from inferenceflow.tables.folders import is_hidden, spellings
from inferenceflow.tables.images import (
    Files,
    ImageFile,
    UnsendableError,
    check_size,
    has_image_suffix,
    images_in,
)
from inferenceflow.tables.table import Table

_BOUNDED_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)  # Python unpacks others all at once.
_ENCRYPTED = 0x1
_LOOKED_AT_ROWS = 100


class Archive(Files):
    def __init__(self, path: Path, *, max_bytes: int | None) -> None:
        self._zip = _open(path)
        members = [each for each in self._zip.infolist() if not each.filename.endswith(("/", "\\"))]
        if max_bytes and sum(each.file_size for each in members) > max_bytes:
            raise TableError(f"It holds more than {max_bytes:,} bytes.")
        if any(
            m.flag_bits & _ENCRYPTED or m.compress_type not in _BOUNDED_METHODS for m in members
        ):
            raise TableError("It is encrypted or unusually compressed; save it as a plain ZIP.")
        named = ((_plain(each.filename), each) for each in members)
        self._members = {name: each for name, each in named if not is_hidden(name)}
        self._by_last_part = defaultdict(list)
        for name in self._members:
            self._by_last_part[posixpath.basename(name)].append(name)
        self.table_folder = ""  # Of the table whose names are looked up.

    @property
    def names(self) -> list[str]:
        return list(self._members)

    def find(self, name: str) -> ImageFile:
        """Find the member at that path from the table, or else the only one that ends with it."""
        for wanted in map(_plain, spellings(name)):
            found = [_plain(f"{self.table_folder}/{wanted}")]
            if found[0] not in self._members:
                alike = self._by_last_part.get(posixpath.basename(wanted), [])
                found = [each for each in alike if f"/{each}".endswith(f"/{wanted}")]
            if len(found) > 1:
                raise UnsendableError(f"several files are named {name!r}; give its folder too")
            if found:
                check_size(name, self._members[found[0]].file_size)
                return ImageFile(name.strip(), partial(self._read, found[0]))
        return super().find(name)

    def image_columns(self, table: Table) -> tuple[int, ...]:
        """Return the columns whose first rows name any of the archive's images."""
        found = set()
        for row in itertools.islice(table.rows(), _LOOKED_AT_ROWS):
            for index, cell in enumerate(row.cells[: len(table.columns)]):
                with contextlib.suppress(UnsendableError):
                    if any(has_image_suffix(each.name) for each in images_in(cell, self)):
                        found.add(index)
        return tuple(sorted(found))

    @contextlib.contextmanager
    def opened(self, name: str) -> Iterator[IO[bytes]]:
        try:
            with self._zip.open(self._members[name]) as member:
                yield member
        except (zipfile.BadZipFile, NotImplementedError, EOFError, ValueError, zlib.error) as error:
            raise TableError(f"{name!r} is damaged in the archive; save it again.") from error

    def _read(self, name: str) -> bytes:
        with self.opened(name) as member:
            # In blocks, since one whole read would unpack past the size that the archive states.
            return b"".join(iter(partial(member.read, 2**20), b""))


def _open(path: Path) -> zipfile.ZipFile:
    try:
        with contextlib.suppress(UnicodeDecodeError):  # macOS writes UTF-8 without saying so.
            return zipfile.ZipFile(path, metadata_encoding="utf-8")
        return zipfile.ZipFile(path)
    except (zipfile.BadZipFile, NotImplementedError, ValueError) as error:
        raise TableError(f"It is not a whole ZIP archive ({error}); save it again.") from error


def _plain(name: str) -> str:
    return posixpath.normpath(unicodedata.normalize("NFC", name).replace("\\", "/")).lstrip("/")
