"""Whether this host can still store files: uploads and results, and their temporary copies."""

import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

from django.conf import settings

# A disk is nearly full below both of these.
LOW_BYTES = 2**30
LOW_SHARE = 0.05
_PROBE = bytes(4096)


@dataclass(frozen=True, slots=True)
class FailingDisk:
    folder: Path
    free_bytes: int = 0
    write_error: str | None = None


def failing_disks() -> list[FailingDisk]:
    """The folders that refuse a write, or whose disk is nearly full. A bucket is not checked."""
    folders = map(Path, filter(None, [settings.MEDIA_ROOT, tempfile.gettempdir()]))
    return [found for folder in folders if (found := _check(folder))]


def _check(folder: Path) -> FailingDisk | None:
    try:
        # The storage's folder is made by the first upload.
        existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
        usage = shutil.disk_usage(existing)
        # Free space does not show a quota, a lack of inodes or a read-only mount.
        with tempfile.TemporaryFile(dir=existing) as probe:
            probe.write(_PROBE)
    except OSError as error:
        return FailingDisk(folder, write_error=error.strerror)
    is_low = usage.free < min(LOW_BYTES, LOW_SHARE * usage.total)
    return FailingDisk(folder, usage.free) if is_low else None
