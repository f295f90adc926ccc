"""All that is known about what earlier versions stored.

Each function takes stored content and returns it in today's form. That happens in memory, since a
folder may be read-only, so the rest of the code knows only one form of everything.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tfdpsc import files

# Data: records and schemas.


def table_cells(folder: Path) -> list[list[str]]:
    """Returns the columns of records of format 1, which kept each as a JSON list on one line."""
    with (folder / "cells.jsonl").open("rb") as file:
        return [json.loads(line) for line in file]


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

# The properties that steps have gained, with what their absence meant.
_TRAINED: dict[str, Any] = {
    "optimizer_library": "tensorflow-privacy",
    "means": None,
    "history": {},
    "device": None,
    "replicas": 1,
}
_PROPERTIES: dict[str, dict[str, Any]] = {
    "ExampleGen": {"edition": 1, "declarations": []},
    "HeldOutGen": {"repeats": None},  # The split that it was charged in sequence with.
    "ModelCheck": {"features_to_adapt": 0},
    "PublicTuner": {"heeds_loss": False},
    "Scorer": {"schema": None},  # Such scores hold no logits or rows either.
    **dict.fromkeys(("Trainer", "Tuner", "StudentTrainer"), _TRAINED),
}


def execution(step: str, stored: dict[str, Any]) -> dict[str, Any]:
    """Returns the record of one run of a step."""
    for output in (stored["outputs"] or {}).values():
        output["properties"] = _PROPERTIES.get(step, {}) | output["properties"]
    return stored


def model_description(
    stored: dict[str, Any],
    family: str | None,
    image: tuple[int, ...] | None,
    training: str,
    scores: tuple[str, ...],
) -> dict[str, Any]:
    """Returns the family and the scores that the first version used without storing them.

    Args:
        stored: What it did store.
        family: The model's, unless that is the default one.
        image: The inputs' shape, if it can be a picture's.
        training: `plain`, `ensemble`, or the method whose loss is used.
        scores: Those that are offered today.
    """
    if training == "plain":
        scores = ("sr", "sctd", "sctd_soft", "mcdo")[: 3 + stored["has_dropout"]]
    default = "scatter" if image and min(image[:2]) >= 16 else "linear"
    return {"family": family or default, "scores": scores}


def manifest(stored: dict[str, Any], root: Path) -> dict[str, Any]:
    """Returns `latest.json`. The flags were once in a file of their own, for the last command."""
    graph: dict[str, Any] = {
        "held_out": None,
        "own_test": None,
        "has_public_data": False,
        "gates": [],
    }
    graph |= stored["graph"]
    flags: dict[str, Any] = {}
    if "flags" not in stored and (root / "flags.json").exists():
        last = files.read_json(root / "flags.json")
        if last.get("examples") in (None, graph["examples"]):
            flags = last["flags"] or last.get("other_flags", {})
    return {"flags": flags, **stored, "graph": graph}
