"""Hashes of settings for cache keys. A key that changes makes a finished run pay again."""

import dataclasses
import hashlib
import json
from collections.abc import Collection
from typing import Any

import numpy as np


def text_of(value: Any) -> bytes:
    """Returns a value's `repr` as NumPy 1 writes it. NumPy 2 would name the type of each scalar."""
    with np.printoptions(legacy="1.21"):
        return repr(value).encode()


def non_defaults(settings: Any, always: Collection[str] = ()) -> dict[str, Any]:
    """Returns the fields of a dataclass that differ from their defaults, in their declared order.

    A cache key made from these stays the same when a later release adds a setting. A field with a
    `default_factory`, or named in `always`, is always kept.
    """
    return {
        field.name: value
        for field in dataclasses.fields(settings)
        if (value := getattr(settings, field.name)) != field.default or field.name in always
    }


def of_settings(settings: Any, always: Collection[str], **contents: Any) -> str:
    """Hashes a settings dataclass so that a field added later changes no earlier hash.

    Args:
        settings: The dataclass.
        always: The fields that every key holds. Any other counts only where it is set.
        **contents: Stand-ins for fields, such as a file's hash for its path.
    """
    values = {name: contents.get(name, v) for name, v in non_defaults(settings, always).items()}
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=str).encode()).hexdigest()
