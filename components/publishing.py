"""What a run hands over: the pushed version, the top-level files, and their privacy report."""

import dataclasses
import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tfdpsc import files
from tfdpsc.components import gate, keys
from tfdpsc.components.artifacts import ChosenRule, Examples, ModelBlessing, bless
from tfdpsc.components.component import Channel, StandardComponent
from tfdpsc.components.run import Job, Properties, Run
from tfdpsc.errors import UnmetError
from tfdpsc.evaluation import pages
from tfdpsc.models import stored as stored_network
from tfdpsc.privacy import report, verification
from tfdpsc.privacy.events import Plan
from tfdpsc.selection.rules import rule_of
from tfdpsc.selection.settings import method_of
from tfdpsc.serving import versions

Summary = dict[str, Any]
_Manifest = dict[str, Any]
_SAVED_MODEL = "Format-Serving"  # TFX's name.
_TWINS = (
    "a record whose inputs equal another person's in another file, or were edited between files: "
    "it has the protection of two runs together"
)
_NOT_EVALUATED = (
    "The model is trained but not evaluated, so nothing shows yet that it is of use. Next comes "
    "`tfdpsc evaluate` or, in Python, `calibrate`."
)


class Pusher(StandardComponent):
    """The shipper, which exports and validates a model that all bless, into `<output_dir>/serving`.

        Pusher(decision=decision, blessings=[evaluator.outputs["blessing"]])

    Args:
        decision: The Calibrator's.
        blessings: The Evaluator's, and every one that a component of your own gives.
    """

    OUTPUTS = {}

    def __init__(
        self, *, decision: Channel[ChosenRule], blessings: Sequence[Channel[ModelBlessing]]
    ) -> None:
        super().__init__()
        self.decision = self._wired("decision", decision, ChosenRule)
        self.blessings = self._all_wired("blessings", blessings, ModelBlessing)

    @staticmethod
    def push(run: Run, destination: Path | None = None) -> Path:
        """Returns the version's folder. An export that is the newest there already is not copied.

        Raises:
            UnmetError: A server could not run the export, or it decides otherwise than the model.
        """
        stated, own = privacy_report(run), run.account.of_folder()

        def served() -> tuple[Any, Any, Any]:
            assert run.rule is not None
            return run.selector(), gate.method_of(run, run.rule.score), rule_of(run.rule)

        def write(job: Job) -> Properties:
            from tfdpsc.serving import saved_model

            folder = job.folders["export"] / _SAVED_MODEL
            saved_model.write_saved_model(*served(), folder)
            pages.write_card(stated, run.schema.schema, folder)
            report.seal(stated, folder)
            return {}

        def validate(job: Job) -> Properties:
            """Uses made-up inputs, so that its blessing says nothing about the data."""
            from tfdpsc.serving import validation

            problems = validation.find_problems(export.path / _SAVED_MODEL, *served())
            return {"blessing": bless(job.folders["blessing"], problems)}

        model = {name: getattr(run, name) for name in ("schema", "models", "methods", "decision")}
        # Versions of libraries and other folders' spends are no reason to ship again.
        facts = [*sorted(own.entries), str(own.shared), *stated["public"], *_blind_spots(run)]
        facts += [str(stated["gate"])] if "gate" in stated else []
        export = run.cached(keys.EXPORT, write, **model, report_key=facts)
        if problems := run.cached(keys.VALIDATION, validate, export=export, **model)["problems"]:
            raise UnmetError(" ".join(problems))
        return versions.push(export.path / _SAVED_MODEL, destination or run.folder / "serving")


def privacy_report(run: Run) -> dict[str, Any]:
    """Reports the spends that the run's artifacts record, beside the rest of the ledger."""
    examples, models, spends = run.examples, run.models, run.spends
    entries = run.charged | run.account.widest().entries
    sources = (examples, run.schema, models[0], run.methods, run.release, run.test_release)
    public = [fact for source in filter(None, sources) for fact in source["public_facts"]]
    if run.has_public_data:
        public.append("the records of --public_data, and any settings that were chosen on them")
    if run.test_is_public:
        public.append("the test split, from a file of its own: its records have NO protection")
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
        selection=dataclasses.asdict(run.rule) if run.rule else None,
    )
    if verdict := gate.stated(run):
        built["gate"] = verdict
    if earlier := _newest_cohort(run).properties.get("history"):
        built["history"] = [*earlier, _as_history(run)]
        targets = [built["target_epsilon"], earlier[-1]["target_epsilon"]]
        built["target_epsilon"] = max(targets) if all(targets) else None
        built["not_covered"] += [_TWINS] * (built["unit"] == "record")
    built["not_covered"] += _blind_spots(run)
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
    verdict = gate.verdict(run) if is_update else None
    found = {"num_units": cohort["num_units"], "comparison": verdict and verdict.comparison}
    return {"version": None, "kind": kind, **found}


def _model_keras(run: Run) -> bytes:
    return stored_network.shareable_model(run.models[0].path / "network")


def publish(run: Run, unmet: Sequence[str] = (), pushed: Path | None = None) -> Summary:
    """Writes model.keras, privacy.json, summary.json and report.html, unless they are current.

    `pushed` is the version that the model has become, in this folder or elsewhere.
    """
    last, record = run.manifest(), run.record()
    pushes = last["pushes"] if last else []
    if pushed:
        is_inside = pushed.parent == run.folder / "serving"
        path = str(pushed.relative_to(run.folder) if is_inside else pushed.absolute())
        pushes = [*(one for one in pushes if one["path"] != path), {**record, "path": path}]
        pushed = pushed if is_inside else None
    manifest = {**record, "unmet": list(unmet), "ledger": sorted(run.charged), "pushes": pushes}
    if last and last["ledger"] == manifest["ledger"]:
        if _is_current(run.folder, last, manifest, pushed):
            if run.flags and json.dumps(run.flags) != json.dumps(last["flags"]):
                run.write_manifest(last | {"flags": run.flags})  # The same data has moved.
            return files.read_json(run.folder / "summary.json")
        version = run.folder / "serving" / str(last["pushed"])
        if not (pushed or unmet) and _agree(last, manifest, "decision", "test_is_public"):
            # Only the evaluation is new, so the version that holds this very rule still stands.
            pushed = version if _is_undated(version / report.REPORT_PATH) else None
    manifest["pushed"] = pushed and pushed.name
    run.retire_manifest()
    summary = _write(run, manifest, pushed)
    run.write_manifest({**manifest, "files": _hashes(run.folder)})
    return summary


def _is_current(folder: Path, last: _Manifest, new: _Manifest, pushed: Path | None) -> bool:
    """An earlier stage of the run that was published last leaves the files as they are, too."""
    if new["graph"]["decision"]:
        is_pushed = len(new["pushes"]) > len(last["pushes"])
        is_pushed |= pushed is not None and pushed.name != last["pushed"]
        if is_pushed or (last["graph"], last["unmet"]) != (new["graph"], new["unmet"]):
            return False
    hashes = _hashes(folder)
    is_whole = len(hashes) >= 3 + bool(last["graph"]["test_scores"])
    is_intact = is_whole and hashes == last.get("files", hashes)
    return _agree(last, new, "models") and is_intact and _is_undated(folder / "privacy.json")


def _agree(last: _Manifest, new: _Manifest, *names: str) -> bool:
    return all(last["graph"][name] == new["graph"][name] for name in names)


def _is_undated(path: Path) -> bool:
    """Whether a report is there, and not the first version's, whose model.keras holds a date."""
    return path.exists() and "model_keras_sha256" in report.read_report(path)


def _write(run: Run, manifest: _Manifest, pushed: Path | None) -> Summary:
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
    if run.test_scores and run.evaluation:
        (labels, results), found = run.test_scores.read(), run.evaluation.properties
        curves = found.get("reliability", ()), found["effects"]
        page = pages.owners_report(summary, results if len(labels) else {}, sealed, *curves)
        with files.atomic_write(folder / "report.html", files.OWNER_ONLY) as file:
            file.write(page.encode())
    else:
        (folder / "report.html").unlink(missing_ok=True)  # It would describe another model.
    return summary


def _hashes(folder: Path) -> dict[str, str]:
    names = ("model.keras", "privacy.json", "summary.json", "report.html")
    return {name: files.sha256_of(folder / name) for name in names if (folder / name).exists()}


def _summary(run: Run, sealed: dict[str, Any], manifest: _Manifest) -> Summary:
    models = run.models
    speeds = [model["examples_per_second"] for model in models if model["examples_per_second"]]
    score = run.decision and run.decision["score"]
    evaluation = run.evaluation.properties if run.evaluation else {}
    first = models[0].properties
    how = {"count": first["replicas"], "engine": first["engine"], "xla": first.get("uses_xla")}
    training = {**sealed["training"], **first["recipe"], "engine": first["engine"]}
    return {
        "format_version": 1,
        "warnings": evaluation.get("warnings", [_NOT_EVALUATED]),
        "method": method_of(score) if score else run.settings.method.method,
        "score": score,
        "threshold": (sealed["selection"] or {}).get("threshold"),
        "classes": list(run.schema.schema.classes),
        "keras_pixel_range": stored_network.pixel_range(models[0].path / "network"),
        "unit": sealed["unit"],
        "privacy": sealed["privacy"],
        "training": training | {"last_step": first["checkpoints"][-1]},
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


def require_met(summary: Summary, outcome: str) -> None:
    """Raises what is unmet, with the way past the gate if that is all."""
    if unmet := summary["unmet"]:
        is_gate = unmet == (summary.get("gate") or {}).get("problems")
        override = ["If you know better, --push_anyway overrides this for free."] * is_gate
        raise UnmetError(" ".join([*unmet, outcome, *override]))


def _blind_spots(run: Run) -> list[str]:
    """Returns what the privacy report must say of the gates: a block is a release with no noise."""
    names = sorted({gate["component"] for gate in run.gates if gate["reads_private"]})
    return [
        f"whether this model was pushed at all: the owner's own check {name} could have blocked "
        "it, and read private records, or exact figures from them, without noise"
        for name in names
    ]
