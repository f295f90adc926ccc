"""Durable writes, versioned JSON and content hashes."""

import contextlib
import hashlib
import json
import os
import secrets
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from tfdpsc.errors import InputError

OWNER_ONLY = 0o600


@contextlib.contextmanager
def atomic_write(path: Path, mode: int = 0o666) -> Iterator[IO[bytes]]:
    """Yields a file that replaces `path` whole once the block ends, or not at all."""
    staged = path.with_name(f".{path.name}.{secrets.token_hex(4)}.tmp")
    try:
        with os.fdopen(os.open(staged, os.O_RDWR | os.O_CREAT | os.O_EXCL, mode), "w+b") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        staged.replace(path)
    finally:
        staged.unlink(missing_ok=True)
    sync(path.parent)


def open_output(path: Path) -> contextlib.AbstractContextManager[IO[bytes]]:
    """Opens a file that the user named, to write it.

    A plain file is replaced whole or not at all. A link, a pipe or a device is written through.
    """
    if path.is_symlink() or (path.exists() and not path.is_file()):
        return path.open("wb")
    return atomic_write(path)


def sync(path: Path) -> None:
    """Puts a file, or a folder's list of names, on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_json(
    path: Path,
    content: Mapping[str, Any],
    mode: int = 0o666,
    version: int = 1,
    crc: bool = False,
    indent: int | None = 2,
) -> None:
    """Atomically writes a JSON object that opens with its `format_version`.

    With `crc`, it ends in a checksum, by which `read_json` notices damage that leaves it JSON.
    With neither that nor an `indent`, long arrays are written several times as fast.
    """
    content = {"format_version": version, **{k: v for k, v in content.items() if k != "crc"}}
    text = json.dumps(content, indent=2 if crc else indent, allow_nan=False, ensure_ascii=False)
    if crc:
        text = f'{text[:-2]},\n  "crc": {zlib.crc32(text[:-2].encode())}\n}}'
    with atomic_write(path, mode) as file:
        file.write(text.encode() + b"\n")


def json_text(content: Any) -> str:
    """Returns strict JSON to print, in ASCII. A figure that is not finite is null."""
    return json.dumps(json.loads(json.dumps(content), parse_constant=lambda _: None), indent=2)


def read_json(path: Path, newest_version: int = 1) -> dict[str, Any]:
    """Reads what `write_json` wrote, `format_version` included."""
    try:
        content = json.loads(text := path.read_bytes())
        version = int(content["format_version"])
        checked, mark, _ = text.rpartition(b',\n  "crc": ')
        if (crc := content.pop("crc", None)) is not None and mark and crc != zlib.crc32(checked):
            raise ValueError("its checksum differs")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except (ValueError, KeyError, TypeError, OverflowError) as error:
        raise InputError(
            f"{path} is damaged or was not written by tfdpsc. Check the path, or restore the "
            "file from a backup."
        ) from error
    if version > newest_version:
        raise InputError(
            f"{path} has format version {version}, and this tfdpsc reads up to "
            f"{newest_version}. Upgrade tfdpsc."
        )
    return content


def sha256_of(path: Path) -> str:
    """Hashes one file's content."""
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def hash_tree(root: Path) -> dict[str, str]:
    """Hashes every file under a folder, by relative path. A single file goes by the name `.`."""
    files = [root] if root.is_file() else sorted(p for p in root.rglob("*") if p.is_file())
    return {path.relative_to(root).as_posix(): sha256_of(path) for path in files}


def require_intact(root: Path, hashes: Mapping[str, str], cure: str) -> None:
    """Refuses a file that has changed since `hash_tree`. Whoever needs a missing one says so."""
    for name, digest in hashes.items():
        if (root / name).exists() and sha256_of(root / name) != digest:
            raise InputError(f"{root / name} is damaged. Restore it from a backup, or {cure}.")
