import hashlib
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.upgrade.recordings import RECORDINGS

ROOT = Path(__file__).parents[2]


def git(*arguments):
    return subprocess.run(["git", "-C", ROOT, *arguments], capture_output=True, check=False)


def test_the_first_release_is_recorded():
    assert "41ba447" in {recording.commit for recording in RECORDINGS}


@pytest.mark.parametrize("recording", RECORDINGS, ids=str)
def test_no_released_migration_is_edited_or_removed(recording):
    released = recording.facts["migrations"]
    present = {
        str(path.relative_to(ROOT)): hashlib.sha256(path.read_bytes()).hexdigest()
        for path in ROOT.glob("*/migrations/*.py")
    }

    assert "scheduling/migrations/0001_initial.py" in released
    changed = [name for name, digest in released.items() if present.get(name) != digest]
    assert changed == [], "Put these back, and add a migration with `make migrations`."


@pytest.mark.parametrize("recording", RECORDINGS, ids=str)
def test_the_recorded_worker_is_the_released_one(recording):
    if not shutil.which("git") or git("cat-file", "-e", recording.commit).returncode:
        pytest.skip("This checkout lacks the release's commit.")

    names = git("ls-tree", "-r", "--name-only", recording.commit, "workers").stdout.decode().split()

    assert sorted(recording.names("workers")) == sorted(names)
    for name in names:
        assert recording.read(name) == git("show", f"{recording.commit}:{name}").stdout, name
