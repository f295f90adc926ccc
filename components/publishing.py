"""The files at the top of an output folder, and the privacy report that they share."""

import dataclasses
import hashlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tfdpsc import files
from tfdpsc.components import gate
from tfdpsc.components.artifacts import Examples
from tfdpsc.components.run import Run
from tfdpsc.models import stored as stored_network
from tfdpsc.privacy import report, verification
from tfdpsc.privacy.events import Plan
from tfdpsc.selection import candidates

Summary = dict[str, Any]
_TWINS = (
    "a record whose inputs equal another person's in another file, or were edited between files: "
    "it has the protection of two runs together"
)
_NOT_EVALUATED = (
    "The model is trained but not evaluated, so nothing shows yet that it is of use. Next comes "
    "`tfdpsc evaluate` or, in Python, `calibrate`."
)


def privacy_report(run: Run) -> dict[str, Any]:
    """Reports the spends that the run's artifacts record, beside the rest of the ledger."""
    examples, models = run.examples, run.models
    spends = run.spends
    entries = {**run.account.of_folder().entries, **run.account.widest().entries}
    later = filter(None, (run.methods, run.release, run.test_release))
    public = [
        fact
        for source in (examples, run.schema, models[0], *later)
        for fact in source["public_facts"]
    ]
    if run.has_public_data:
        public.append("the records of --public_data, and any settings that were chosen on them")
    if run.test_is_public:
        public.append("the test split, from a file of its own: its records have NO protection")
    decision = run.decision and run.decision.decision
    built = report.build_report(
        dataclasses.replace(run.budget.budget, plan=Plan(**models[0]["plan"])),
        list(spends.values()),
        [entry.spend for entry in entries.values() if entry.id not in spends],
        unit=examples["unit"],
        num_units=examples["num_units"],
        updates=[model["updates"] for model in models],
        optimizers=[model["optimizer_library"] for model in models],
        means=models[0]["means"],
        public=list(dict.fromkeys(public)),
        selection=dataclasses.asdict(decision) if decision else None,
    )
    if verdict := gate.stated(run):
        built["gate"] = verdict
    if earlier := _newest_cohort(run).properties.get("history"):
        built["history"] = [*earlier, _as_history(run)]
        targets = [built["target_epsilon"], earlier[-1]["target_epsilon"]]
        built["target_epsilon"] = max(targets) if all(targets) else None
        built["not_covered"] += [_TWINS] * (built["unit"] == "record")
    built["not_covered"] += not_covered(run)
    return {**built, "model_keras_sha256": hashlib.sha256(_model_keras(run)).hexdigest()}


def history_after(run: Run) -> list[dict[str, Any]]:
    """Returns a report's `history` up to this model, with all that `verify` needs of it."""
    stated = privacy_report(run)
    training = {name: stated[name] for name in verification.OF_A_TRAINING}
    last = {"version": run.version, "cohort": run.examples.part("train").cohort, **training}
    return [*stated.get("history", [])[:-1], _as_history(run) | last]


def _newest_cohort(run: Run) -> Examples:
    examples = run.holder("calibration")
    return examples if "history" in examples.properties else run.examples


def _as_history(run: Run) -> dict[str, Any]:
    cohort = _newest_cohort(run)
    is_update = "history" in cohort.properties
    kind = ("update" if cohort.nominal_size("train") else "thresholds") if is_update else "run"
    comparison = verdict.comparison if is_update and (verdict := gate.verdict(run)) else None
    return {
        "version": None,
        "kind": kind,
        "num_units": cohort["num_units"],
        "comparison": comparison,
    }


def _model_keras(run: Run) -> bytes:
    return stored_network.shareable_model(run.models[0].path / "network")


def publish(run: Run, unmet: Sequence[str] = (), pushed: Path | None = None) -> Summary:
    """Writes model.keras, privacy.json, summary.json and report.html, unless they are current.

    `pushed` is the version that the model has become, in this folder or elsewhere.
    """
    last, graph = run.manifest(), run.graph()
    pushes = last["pushes"] if last else []
    if pushed:
        is_inside = pushed.parent == run.folder / "serving"
        path = str(pushed.relative_to(run.folder) if is_inside else pushed.absolute())
        pushes = [*(one for one in pushes if one["path"] != path), {**run.record(), "path": path}]
        pushed = pushed if is_inside else None
    manifest = {"graph": graph, "unmet": list(unmet), "pushed": pushed and pushed.name}
    manifest |= {"ledger": sorted(run.account.of_folder().entries), "pushes": pushes}
    if last and _is_current(run, last, manifest):
        if run.flags and json.dumps(run.flags) != json.dumps(last["flags"]):
            run.write_manifest(last | {"flags": run.flags})  # The same data has moved.
        return files.read_json(run.folder / "summary.json")
    if last and not (pushed or unmet) and (pushed := _pushed_already(run, last, manifest)):
        manifest["pushed"] = pushed.name
    run.retire_manifest()
    summary = _write(run, manifest, pushed)
    run.write_manifest({**manifest, "files": _hashes(run.folder), **run.record()})
    return summary


def _write(run: Run, manifest: dict[str, Any], pushed: Path | None) -> Summary:
    folder = run.folder
    if pushed:
        sealed = report.read_report(pushed / report.REPORT_PATH)
    else:
        sealed = report.seal(privacy_report(run))
    summary = _summary(run, sealed, manifest)
    with files.atomic_write(folder / "model.keras") as file:
        file.write(_model_keras(run))
    files.write_json(folder / "privacy.json", sealed)
    files.write_json(folder / "summary.json", summary, files.OWNER_ONLY)
    if run.test_scores is None:
        (folder / "report.html").unlink(missing_ok=True)  # It would describe another model.
    else:
        from tfdpsc.evaluation import pages

        labels, results = run.test_scores.read()
        assert run.evaluation is not None
        found = run.evaluation.properties
        card = pages.owners_report(
            summary,
            results if len(labels) else {},
            sealed,
            found.get("reliability", ()),
            found["effects"],
        )
        with files.atomic_write(folder / "report.html", files.OWNER_ONLY) as file:
            file.write(card.encode())
    return summary


def _hashes(folder: Path) -> dict[str, str]:
    names = ("model.keras", "privacy.json", "summary.json", "report.html")
    return {name: files.sha256_of(folder / name) for name in names if (folder / name).exists()}


def _pushed_already(run: Run, last: Mapping[str, Any], manifest: Mapping[str, Any]) -> Path | None:
    """Returns the version that holds this very rule, where only the evaluation is new."""
    version = run.folder / "serving" / str(last["pushed"])
    is_same = all(last["graph"][k] == manifest["graph"][k] for k in ("decision", "test_is_public"))
    if not (is_same and last["ledger"] == manifest["ledger"] and version.is_dir()):
        return None
    is_recent = "model_keras_sha256" in report.read_report(version / report.REPORT_PATH)
    return version if is_recent else None


def _is_current(run: Run, last: Mapping[str, Any], manifest: Mapping[str, Any]) -> bool:
    """An earlier stage of the run that was published last leaves the files as they are, too."""
    hashes = _hashes(run.folder)
    if len(hashes) < 3 + bool(last["graph"]["test_scores"]) or hashes != last.get("files", hashes):
        return False
    if "model_keras_sha256" not in report.read_report(run.folder / "privacy.json"):
        return False  # Its model.keras holds a date.
    is_same_model = last["graph"]["models"] == manifest["graph"]["models"]
    if not is_same_model or last["ledger"] != manifest["ledger"]:
        return False
    if manifest["graph"]["decision"] is None:
        return True
    same_push = manifest["pushed"] in (None, last["pushed"])
    same_push &= len(manifest["pushes"]) == len(last["pushes"])
    return last["graph"] == manifest["graph"] and last["unmet"] == manifest["unmet"] and same_push


def _summary(run: Run, sealed: dict[str, Any], manifest: dict[str, Any]) -> Summary:
    models = run.models
    speeds = [model["examples_per_second"] for model in models if model["examples_per_second"]]
    score = run.decision and run.decision["score"]
    evaluation = run.evaluation.properties if run.evaluation else {}
    first = models[0].properties
    how = {
        "count": first["replicas"],
        "engine": first["engine"],
        "xla": first.get("uses_xla"),
    }
    return {
        "format_version": 1,
        "warnings": evaluation.get("warnings", [_NOT_EVALUATED]),
        "method": candidates.method_of(score) if score else run.settings.method.method,
        "score": score,
        "threshold": (sealed["selection"] or {}).get("threshold"),
        "classes": list(run.schema.schema.classes),
        "keras_pixel_range": stored_network.pixel_range(models[0].path / "network"),
        "unit": sealed["unit"],
        "privacy": sealed["privacy"],
        "training": {
            **sealed["training"],
            **first["recipe"],
            "engine": first["engine"],
            "last_step": first["checkpoints"][-1],
        },
        "history": first["history"],
        "device": first["device"] and first["device"] | how,
        "pate": sealed["pate"] and {**sealed["pate"], **first["pate"]},
        "selection": sealed["selection"],
        "options": run.decision["options"] if run.decision else [],
        "gate": sealed.get("gate"),
        "comparison": (verdict := gate.verdict(run)) and verdict.comparison,
        "versions": sealed.get("history", []),
        "test": evaluation.get("test"),
        "methods": evaluation.get("methods", {}),
        "per_class": evaluation.get("per_class", {}),
        "subgroups": evaluation.get("subgroups", {}),
        "examples_per_second": len(speeds) / sum(1 / s for s in speeds) if speeds else None,
        "pushed_version": manifest["pushed"] and int(manifest["pushed"]),
        "unmet": manifest["unmet"],
    }


def override(summary: Summary) -> list[str]:
    """Returns the way past the gate, if nothing else is unmet."""
    is_gate = summary["unmet"] == (summary.get("gate") or {}).get("problems")
    return ["If you know better, --push_anyway overrides this for free."] * is_gate


def not_covered(run: Run) -> list[str]:
    """Returns what the privacy report must say of the gates: a block is a release with no noise."""
    names = sorted({gate["component"] for gate in run.gates if gate["reads_private"]})
    return [
        f"whether this model was pushed at all: the owner's own check {name} could have blocked "
        "it, and read private records, or exact figures from them, without noise"
        for name in names
    ]
