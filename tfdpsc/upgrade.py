"""All that is known about what earlier versions stored.

Each function takes stored content and returns it in today's form. That happens in memory, since a
folder may be read-only, so the rest of the code knows only one form of everything.
"""

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tfdpsc import files
from tfdpsc.errors import InputError

# Data: records and schemas.


def was_checked(examples: Any) -> bool:
    """Whether a model on these stored examples was checked first. The first edition's were not."""
    return examples["edition"] > 1


def require_other_frame(stored: Any, columns: Sequence[Any], examples: Any, folder: Path) -> None:
    """Refuses examples that may be the first edition's `stored` DataFrame, with its `columns`.

    A frame is known by its values as they are read. Its numbers have always been read alike, but
    its dates and labels have not.
    """

    def cells(holder: Any, name: str | None) -> list[str]:
        parts = map(holder.split, holder.hashed_splits)
        return sorted(
            np.concatenate([p.column(name) if name else np.asarray(p.labels) for p in parts])
        )

    names = [column.name for column in columns]
    if was_checked(stored) or not names or names != [c.name for c in examples.declared().columns]:
        return
    changed = {name for name in [None, *names] if cells(stored, name) != cells(examples, name)}
    if changed and changed.isdisjoint(c.name for c in columns if c.type == "number"):
        raise InputError(
            f"{folder} holds a run on what may be this very table, from a version that read some "
            "dates and labels differently. Open that run for free with `tfdpsc.load`, or train "
            "again, which is a new spend, in another `output_dir`."
        )


# Models: networks and layers.


def first_layer_module(module: str) -> str:
    """Gives the path that a layer's module had at first, which stored models and keys hold."""
    return module.replace("tfdpsc.models.layers.", "tfdpsc.models.")


def is_private_model(path: Path) -> bool:
    """Says so of a model.keras that carries no spends, by the report that lies beside it."""
    if not (path.is_file() and (beside := path.with_name("privacy.json")).is_file()):
        return False
    report = files.read_json(beside, sys.maxsize)
    is_same = report.get("model_keras_sha256") in (None, files.sha256_of(path))
    return path.name == "model.keras" and is_same and report["privacy"]["private"]


# Privacy: ledgers.


def ledger_from_results(folder: Path, all_steps: int) -> dict[str, Any]:
    """Rebuilds the lost ledger of a folder from before there was a spare copy of it.

    The spends come from the steps' records or else from the report, each with `all_steps` released.
    """

    def read(pattern: str) -> list[dict[str, Any]]:
        return [files.read_json(path, sys.maxsize) for path in folder.glob(pattern)]

    ledger: dict[str, Any] = {}
    steps = read("pipeline/*/executions/*.json")
    spends = {token: spend for step in steps for token, spend in step["spends"].items()}
    for report in read("privacy.json"):
        ledger |= {key: report["privacy"][key] for key in ("delta", "accountant")}
        spends = spends or dict(enumerate(report["spends"] + report["other_spends"]))
    for last in read("pipeline/latest.json") + read("pipeline/flags.json"):
        flags = last.get("options") or last.get("flags") or last.get("other_flags") or {}
        ledger["shared"] = flags.get("ledger", ledger.get("shared"))
    finished = {"folder": str(folder), "started": True, "steps_released": all_steps}
    entries = [{"id": str(token), "spend": spend, **finished} for token, spend in spends.items()]
    return {**ledger, "entries": entries}


# Selection: rules.


def decision(stored: Mapping[str, Any]) -> dict[str, Any]:
    """A decision, or a report's `selection`. The first version's only certificate was its risk."""
    risk = {"kind": "risk", "class": None, "subgroup": None, "bound": stored["target_risk"]}
    return {"certificates": [risk] if stored["target_risk"] else [], **stored}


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
    "ExampleGen": {"edition": 1, "declarations": [], "notes_charges": False},
    # `repeats` is the split that it was charged in sequence with.
    "HeldOutGen": {"repeats": None, "notes_charges": False},
    "TestGen": {"partition": None, "notes_charges": True},  # None was ever charged.
    "SchemaGen": {"public_facts": []},
    "Calibrator": {"precedes_test": False},
    "ModelCheck": {"features_to_adapt": 0},
    "PublicTuner": {"heeds_loss": False},
    "Thresholder": {"options": []},
    "Scorer": {"schema": None},  # Such scores hold no logits or rows either.
    **dict.fromkeys(("Trainer", "Updater", "Tuner", "StudentTrainer"), _TRAINED),
}


def execution(step: str, stored: dict[str, Any]) -> dict[str, Any]:
    """Returns the record of one run of a step."""
    for output in (stored["outputs"] or {}).values():
        output["properties"] = _PROPERTIES.get(step, {}) | output["properties"]
    return stored


def complete_description(
    stored: dict[str, Any], family: str | None, image: Sequence[int] | None, scores: Sequence[str]
) -> None:
    """Adds the family and the scores that the first version used without storing them.

    Args:
        stored: A model's description.
        family: The model's, unless that is the default one.
        image: The inputs' shape, if it can be a picture's.
        scores: Those that are offered today. Only a plain model's have changed.
    """
    if "family" not in stored:
        first = ("sr", "sctd", "sctd_soft", "mcdo")[: 3 + stored["has_dropout"]]
        default = "scatter" if image and min(image[:2]) >= 16 else "linear"
        stored |= {"family": family or default, "scores": first if "sr" in scores else scores}


def manifest(stored: dict[str, Any], root: Path) -> dict[str, Any]:
    """Returns `latest.json`. The flags were once in a file of their own, for the last command."""
    graph: dict[str, Any] = {
        "held_out": None,
        "own_test": None,
        "test_release": None,
        "has_public_data": False,
        "gates": [],
    }
    graph |= stored["graph"]
    flags: dict[str, Any] = {}
    if "flags" not in stored and (root / "flags.json").exists():
        last = files.read_json(root / "flags.json")
        if last.get("examples") in (None, graph["examples"]):
            flags = last["flags"] or last.get("other_flags", {})
    record = {"flags": flags, **stored, "graph": graph}
    pushes = [{**record, "path": f"serving/{stored['pushed']}"}] if stored["pushed"] else []
    return {"pushes": pushes, **record}
