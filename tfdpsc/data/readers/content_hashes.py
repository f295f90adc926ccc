"""Hashes of the data's files, by which the cache knows them."""

import dataclasses
import hashlib
import json
import os
import tempfile
from collections.abc import Iterable
from pathlib import Path

from tfdpsc import files
from tfdpsc.data.readers import dispatch, listed_images, tfds_sets
from tfdpsc.data.readers.request import Request, files_under
from tfdpsc.data.tables.raw_table import RawTable
from tfdpsc.errors import InputError


def of_data(name: str) -> str:
    """Hashes the content of a file, a folder or a named data set, but not its path."""
    if name == dispatch.DIGITS:
        return name
    is_tfds = name.startswith(tfds_sets.PREFIX)
    try:
        root = (
            tfds_sets.prepared_folder(name.removeprefix(tfds_sets.PREFIX))
            if is_tfds
            else dispatch.existing(name)
        )
        if root.is_file():
            return files.sha256_of(root)
        # Names inside a folder are content too: they give the classes and the splits.
        folders = sorted(p.relative_to(root).as_posix() for p in root.glob("[!.]*/") if p.is_dir())
        digest = hashlib.sha256(json.dumps(folders).encode())
        for path in map(Path, files_under(root)):
            digest.update(os.fsencode(path.relative_to(root)) + b"\0")
            digest.update(files.sha256_of(path).encode() if path.is_file() else b"")
        return digest.hexdigest()
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}. Check it.") from error


def of_pictures(tables: Iterable[str], request: Request) -> str:
    """Hashes the pictures that `request.image_column` names in these tables."""
    digest = hashlib.sha256()
    with tempfile.TemporaryDirectory() as scratch:
        request = dataclasses.replace(request, scratch=Path(scratch), test_only=True)
        for name in tables:
            try:
                splits = dispatch.read_splits(name, request)
            except InputError:  # A finished run's table may mix encodings, and keeps its key.
                splits = dispatch.read_splits(name, dataclasses.replace(request, encoding="latin1"))
            for split in splits.values():
                if isinstance(split, RawTable):
                    for path in listed_images.listed_files(split, dispatch.existing(name), request):
                        digest.update(files.sha256_of(Path(path)).encode())
    return digest.hexdigest()
