"""All that is known about what earlier versions stored.

Each function takes stored content and returns it in today's form. That happens in memory, since a
folder may be read-only, so the rest of the code knows only one form of everything.
"""

from collections.abc import Mapping
from typing import Any

# Data: records and schemas.


# Models: networks and layers.


def network_record(record: dict[str, Any]) -> dict[str, Any]:
    """Completes network.json. Before version 3 there was no pixel range, and no head was packed."""
    return {**record, "wiring": {"pixel_range": None, "packed": False, **record["wiring"]}}


def first_layer_module(module: str) -> str:
    """Gives the path that a layer's module had at first, which stored models and keys hold."""
    return module.replace("tfdpsc.models.layers.", "tfdpsc.models.")


# Privacy and training: ledgers, reports and checkpoints.


# Selection and serving: calibration releases, rules and exports.


def decision(stored: Mapping[str, Any]) -> dict[str, Any]:
    """A decision, or a report's `selection`. The first version's only certificate was its risk."""
    risk = {"kind": "risk", "class": None, "subgroup": None, "bound": stored["target_risk"]}
    return {"certificates": [risk] if stored["target_risk"] else [], **stored}


def calibration_release(stored: Mapping[str, Any]) -> dict[str, Any]:
    """A release.json. The first version released no leads."""
    return {"leads": None, **stored}


# Runs: executions and manifests.
