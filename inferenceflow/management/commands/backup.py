from pathlib import Path
from typing import Any

from django.core.management.base import CommandParser
from django.utils import timezone

from billing.errors import DomainError
from inferenceflow.management.base import OperatorCommand
from inferenceflow.operations.backup.create import take_backup


class Command(OperatorCommand):
    help = "Write the database and the stored files to one archive. Jobs may run meanwhile."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument(
            "archive",
            nargs="?",
            default=".",
            help="a new file, or a FOLDER/ to write inferenceflow-TIME.zip in, which is made if"
            " it is missing (default: this folder)",
        )

    def handle(self, *, archive: str | Path, **options: Any) -> None:
        archive = _archive_path(str(archive))
        manifest = take_backup(archive)
        for name in manifest.lost_files:
            self.stderr.write(f"The stored file {name} is missing, and so is not in the backup.")
        self.stdout.write(
            f"Backed up the database and {len(manifest.files):,} stored files."
            f" The archive holds prompts and secrets, so keep it private:\n{archive}"
        )


def _archive_path(given: str) -> Path:
    """The archive's path. `given` is a string because `Path` drops a folder's trailing slash."""
    path = Path(given)
    if not (path.is_dir() or given.endswith(("/", "/."))):
        return path
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
    except FileExistsError:
        raise DomainError(f"{path} is a file, not a folder: move it, or choose another.") from None
    except OSError as error:
        raise DomainError(f"The folder {path} cannot be made ({error.strerror}).") from error
    return path / f"inferenceflow-{timezone.now():%Y%m%dT%H%M%SZ}.zip"
