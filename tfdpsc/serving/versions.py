"""Integer version folders, as TensorFlow Serving finds them."""

import errno
import secrets
import shutil
from pathlib import Path
from typing import Any

import filelock

from tfdpsc import files
from tfdpsc.errors import InputError, UnmetError
from tfdpsc.privacy import report
from tfdpsc.serving import model_server

_STAGING = ".staging-"


def list_versions(base: Path) -> list[Path]:
    """Returns the version folders, oldest first."""
    named = (path for path in base.glob("*") if path.name.isascii() and path.name.isdecimal())
    return sorted(filter(Path.is_dir, named), key=lambda path: int(path.name))


def require_versions(base: Path, version: int | None = None) -> list[Path]:
    """Returns all version folders, oldest first, or just this one. Refuses to return none."""
    folders = [path for path in list_versions(base) if version in (None, int(path.name))]
    if not folders:
        raise InputError(
            f"There is no pushed model{'' if version is None else f' {version}'} in {base}. "
            "Check the path, or push one with `tfdpsc export`."
        )
    return folders


def intact_report(folder: Path) -> dict[str, Any]:
    """Returns a version's report, once it and the files that it lists prove undamaged."""
    stored, cure = report.read_report(folder / report.REPORT_PATH), f"delete {folder} and export"
    if stored.get("checksum") != report.checksum(stored):
        raise InputError(f"{folder / report.REPORT_PATH} is damaged. Restore it, or {cure}.")
    files.require_intact(folder, stored["files"], cure)
    return stored


def privacy_of(folder: Path) -> report.Privacy:
    """Returns the guarantee that a version's own report states."""
    return report.Privacy(**intact_report(folder)["privacy"])


def push(export: Path, base: Path) -> Path:
    """Makes `export` the newest version, whole or not at all. Never touches an existing one.

    An export that already is the newest version is not pushed again.

    Raises:
        InputError: The export is damaged.
        UnmetError: It has no privacy, and the version that it would follow has.
    """
    hashes, _ = files.hash_tree(export), intact_report(export)
    base.mkdir(parents=True, exist_ok=True)
    # The system frees the lock when its holder dies. So whatever is staged once we hold it was
    # left by a push that was killed, however recently.
    with filelock.FileLock(base / ".lock"):
        for stale in base.glob(f"{_STAGING}*"):
            shutil.rmtree(stale, ignore_errors=True)
        model_server.write_missing(base)
        existing = list_versions(base)
        if existing and files.hash_tree(existing[-1]) == hashes:
            return existing[-1]
        reported = [version for version in existing if (version / report.REPORT_PATH).exists()]
        if reported and privacy_of(reported[-1]).private and not privacy_of(export).private:
            raise UnmetError(
                f"This model has no privacy, and would be served in place of the private "
                f"{reported[-1]}. Export a baseline to another folder. Nothing was pushed."
            )
        staged = base / f"{_STAGING}{secrets.token_hex(4)}"
        try:
            _copy(export, staged)
            if files.hash_tree(staged) != hashes:
                raise OSError(errno.EIO, "The export changed as it was copied", str(staged))
            pushed = _rename_to_free_number(staged, int(existing[-1].name) + 1 if existing else 1)
        finally:
            shutil.rmtree(staged, ignore_errors=True)
        files.sync(base)
    return pushed


def _copy(export: Path, staged: Path) -> None:
    """Unlike `shutil.copytree`, lets a full disk's error through with its errno."""
    staged.mkdir()
    for path in sorted(export.rglob("*")):
        if path.is_dir():
            (staged / path.relative_to(export)).mkdir()
        else:
            shutil.copyfile(path, staged / path.relative_to(export))
    for path in [*staged.rglob("*"), staged]:
        files.sync(path)


def _rename_to_free_number(staged: Path, number: int) -> Path:
    while True:
        try:
            return staged.rename(staged.with_name(str(number)))
        except OSError as error:
            if error.errno not in (errno.EEXIST, errno.ENOTEMPTY, errno.ENOTDIR):
                raise
            number += 1  # Something other than tfdpsc has taken it.
