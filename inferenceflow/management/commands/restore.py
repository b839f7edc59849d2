from pathlib import Path
from typing import Any

from django.core.management.base import CommandParser

from inferenceflow.management.base import OperatorCommand
from inferenceflow.operations.backup.restore import restore_backup


class Command(OperatorCommand):
    help = "Restore a backup into an empty home, or an empty configured database and storage."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("archive", type=Path, help="as `inferenceflow backup` wrote it")

    def handle(self, *, archive: Path, **options: Any) -> None:
        manifest = restore_backup(archive)
        self.stdout.write(
            f"Restored the database and {len(manifest.files):,} stored files, as they were at"
            f" {manifest.taken_at:%Y-%m-%d %H:%M:%S} UTC. Unfinished jobs go on once the service"
            " runs.\nKeys and hosts that were revoked since then work again: revoke them again."
        )
