"""The file that results go to. What it held before is kept beside it, since that was paid for."""

import contextlib
import filecmp
import gzip
import hashlib
import itertools
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from inferenceflow.client.errors import ClientError
from inferenceflow.output.terminal import say
from inferenceflow.stack.home import Home, write_private


def check_writable(output: Path, source: Path | None) -> None:
    """Check that the output can be written, before the job is paid for."""
    if source and output.exists() and source.exists() and output.samefile(source):
        raise ClientError(f"The results would overwrite {source}; choose another file with -o.")
    target = output if output.exists() else output.parent
    is_usable = output.exists() or output.parent.is_dir()
    if output.is_dir() or not is_usable or not os.access(target, os.W_OK):
        raise ClientError(f"The results cannot be written to {output}; choose a file with -o.")


def tagged(path: Path, tag: object) -> Path:
    """Return `NAME.TAG.csv` for `NAME.csv`."""
    suffix = "".join(path.suffixes[-2 if path.suffix == ".gz" else -1 :])
    return path.with_name(f"{path.name.removesuffix(suffix)}.{tag}{suffix}")


def for_sample(output: Path) -> Path:
    """Return `output`, or another path if it holds anything but an earlier sample."""
    with contextlib.suppress(OSError):
        if not _has_content(output) or _sample_mark(output).read_text() == _digest(output):
            return output
    say(f"{output} is left as it is, since this is only a sample")
    return tagged(output, "sample")


def mark_as_sample(output: Path) -> None:
    with contextlib.suppress(OSError):  # A client needs no home.
        if _has_content(output):
            write_private(_sample_mark(output), _digest(output))


@contextlib.contextmanager
def writing(output: Path, folder: Path, *, replace: bool) -> Iterator[IO[bytes]]:
    """Yield a file in `folder`. Only once it is whole is the output touched."""
    draft = folder / "output"
    try:
        with draft.open("wb") as file:
            packed: Any = output.suffix == ".gz" and gzip.GzipFile("", "wb", 6, file, mtime=0)
            with packed or contextlib.nullcontext(file) as stream:
                yield stream
        if not replace and _has_content(output) and not filecmp.cmp(draft, output, shallow=False):
            say(f"What {output} held is now in {_keep(output)}")
        # Copied, not renamed: the output may be a pipe, a link, or have permissions of its own.
        with draft.open("rb") as whole, output.open("wb") as target:
            shutil.copyfileobj(whole, target)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise ClientError(
            f"The results could not be written to {output} ({error.strerror or error});"
            " fix that, and the same command fetches them again."
        ) from error


def _keep(output: Path) -> Path:
    real = output.resolve() if output.is_symlink() else output
    names = (tagged(real, number) for number in itertools.count(1))
    return Path(shutil.copy2(real, next(name for name in names if not os.path.lexists(name))))


def _has_content(path: Path) -> bool:
    return path.is_file() and path.stat().st_size > 0


def _sample_mark(output: Path) -> Path:
    return Home().path / "samples" / hashlib.sha256(bytes(output.resolve())).hexdigest()


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
