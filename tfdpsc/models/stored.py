"""Reads a saved network's folder without TensorFlow."""

import zipfile
from pathlib import Path
from typing import Any

from tfdpsc import files
from tfdpsc.errors import InputError
from tfdpsc.models import canonical

NETWORK_VERSION = 2


def read_record(folder: Path) -> dict[str, Any]:
    """Returns what `Network.save` wrote beside the Keras model."""
    return files.read_json(folder / "network.json", NETWORK_VERSION)


def shareable_model(folder: Path) -> bytes:
    """Returns the content of the model.keras that may be given to anybody."""
    renumber = not read_record(folder)["wiring"].get("public_names")
    try:
        return canonical.keras_bytes(folder / "model.keras", renumber)
    except (FileNotFoundError, zipfile.BadZipFile) as error:
        raise InputError(
            f"{folder / 'model.keras'} is missing or damaged. Restore it from a backup."
        ) from error
