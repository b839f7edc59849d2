from pathlib import Path
from typing import Any

from django.core.management.base import CommandParser
from django.utils import timezone

from inferenceflow.backup.taking import take_backup
from inferenceflow.management.base import OperatorCommand


class Command(OperatorCommand):
    help = "Write the database and the stored files to one archive. Jobs may run meanwhile."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument(
            "archive",
            nargs="?",
            type=Path,
            default=Path(),
            help="a new file, or a folder to write inferenceflow-TIME.zip in (default: this one)",
        )

    def handle(self, *, archive: Path, **options: Any) -> None:
        if archive.is_dir():
            archive /= f"inferenceflow-{timezone.now():%Y%m%dT%H%M%SZ}.zip"
        manifest = take_backup(archive)
        for name in manifest.lost_files:
            self.stderr.write(f"The stored file {name} is missing, and so is not in the backup.")
        self.stdout.write(
            f"Backed up the database and {len(manifest.files):,} stored files."
            f" The archive holds prompts and secrets, so keep it private:\n{archive}"
        )
