"""Installs a server that the machine lacks from conda-forge, once for each user."""

import asyncio
import os
import re
import shutil
import sys
from pathlib import Path

from platformdirs import site_cache_path, user_cache_path

from inferenceflow.stack.errors import StackError
from inferenceflow.stack.locks import lock


def cache_path() -> Path:
    if configured := os.environ.get("INFERENCEFLOW_CACHE"):
        return Path(configured).expanduser().absolute()
    # PostgreSQL will not run as root, and no other user can reach root's own cache.
    return (site_cache_path if os.geteuid() == 0 else user_cache_path)("inferenceflow")


def installed_programs(spec: str, *, advice: str) -> Path:
    """Return the `bin` folder of `spec`, installing it if needed. Errors end with `advice`."""
    prefix = cache_path() / re.sub(r"\W+", "-", spec).strip("-")
    if not (prefix / ".complete").exists():
        umask = os.umask(0o022)
        try:
            _install_once(spec, prefix)
        except Exception as error:  # rattler's errors share no base class.
            cause = str(error).strip().partition("\n")[0].rstrip(".")
            raise StackError(
                f"{spec} is not on this machine and could not be installed from conda-forge"
                f" ({cause}); {advice}."
            ) from error
        finally:
            os.umask(umask)
    return prefix / "bin"


def _install_once(spec: str, prefix: Path) -> None:
    prefix.parent.mkdir(parents=True, exist_ok=True)
    with lock(prefix.parent / "install.lock"):
        if (prefix / ".complete").exists():
            return
        print(f"Installing {spec} from conda-forge into {prefix}", file=sys.stderr)
        shutil.rmtree(prefix, ignore_errors=True)
        asyncio.run(_install(spec, prefix, downloads=prefix.parent / "downloads"))
        (prefix / ".complete").touch()


async def _install(spec: str, prefix: Path, *, downloads: Path) -> None:
    import rattler

    records = await rattler.solve(
        ["conda-forge"],
        [spec],
        gateway=rattler.Gateway(cache_dir=downloads / "index"),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(records, prefix, cache_dir=downloads / "packages", show_progress=False)
