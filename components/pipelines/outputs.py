"""The files at the top of an output folder."""

import contextlib
import dataclasses
import hashlib
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tfdpsc import files
from tfdpsc.components.orchestration.runner import Runner
from tfdpsc.components.orchestration.settings import Settings
from tfdpsc.components.pipelines import additions
from tfdpsc.components.pipelines.run_state import RunState
from tfdpsc.errors import InputError
from tfdpsc.models import stored as stored_network
from tfdpsc.privacy import report, tf_privacy
from tfdpsc.privacy.plan import Plan
from tfdpsc.selection import candidates

Summary = dict[str, Any]
_MANIFEST, _PREVIOUS = "latest.json", "previous.json"
_GATED = 2  # The version of a manifest with gates, which an earlier release would push past.
_NOT_EVALUATED = (
    "The model is trained but not evaluated, so nothing shows yet that it is of use. Next comes "
    "`tfdpsc evaluate` or, in Python, `calibrate`."
)


def privacy_report(runner: Runner, state: RunState) -> dict[str, Any]:
    """Reports the spends that the state's artifacts record, beside the rest of the ledger."""
    examples, models = runner.get(state.examples), [runner.get(model) for model in state.models]
    spends = {t: s for end in state.ends() for t, s in runner.get(end).spends.items()}
    entries = {**runner.account.own().entries, **runner.account.widest().entries}
    sources: list[Any] = [state.methods, state.release]
    later = [runner.get(source) for source in sources if source]
    public = [fact for source in (examples, models[0], *later) for fact in source["public_facts"]]
    if state.has_public_data:
        public.append("the records of --public_data, and any settings that were chosen on them")
    if state.test_is_public:
        # The first release could also make a random part of the private file public.
        origin = ", from a file of its own" if runner.get(state.test_examples).has_own_test else ""
        public.append(f"the test split{origin}: its records have NO protection")
    decision = state.decision and runner.get(state.decision).decision
    built = report.build_report(
        dataclasses.replace(runner.get(state.budget).budget, plan=Plan(**models[0]["plan"])),
        list(spends.values()),
        [entry.spend for entry in entries.values() if entry.id not in spends],
        unit=examples["unit"],
        num_units=examples["num_units"],
        updates=[model["updates"] for model in models],
        optimizers=[model.properties.get("optimizer_library", tf_privacy.NAME) for model in models],
        means=models[0].properties.get("means"),
        public=list(dict.fromkeys(public)),
        selection=dataclasses.asdict(decision) if decision else None,
    )
    built["not_covered"] += additions.not_covered(state)
    return {**built, "model_keras_sha256": hashlib.sha256(_model_keras(runner, state)).hexdigest()}


def _model_keras(runner: Runner, state: RunState) -> bytes:
    return stored_network.shareable_model(runner.get(state.models[0]).path / "network")


def publish(
    runner: Runner,
    state: RunState,
    settings: Settings,
    unmet: Sequence[str] = (),
    pushed: Path | None = None,
) -> Summary:
    """Writes model.keras, privacy.json, summary.json and report.html, unless they are current."""
    folder, addresses = runner.output_dir, state.to_json(runner)
    manifest = {"graph": addresses, "unmet": list(unmet), "pushed": pushed and pushed.name}
    manifest["ledger"] = sorted(runner.account.own().entries)
    if _is_current(runner, manifest):
        return files.read_json(folder / "summary.json")
    if pushed is None and not unmet and (pushed := _pushed_already(runner, manifest)):
        manifest["pushed"] = pushed.name
    with contextlib.suppress(FileNotFoundError):  # A crash must not hide the finished model.
        (runner.root / _MANIFEST).replace(runner.root / _PREVIOUS)

    if pushed:
        sealed = report.read_report(pushed / report.REPORT_PATH)
    else:
        sealed = report.seal(privacy_report(runner, state))
    summary = _summary(runner, state, settings, sealed, manifest)
    with files.atomic_write(folder / "model.keras") as file:
        file.write(_model_keras(runner, state))
    files.write_json(folder / "privacy.json", sealed)
    files.write_json(folder / "summary.json", summary, files.OWNER_ONLY)
    if state.test_scores is None:
        (folder / "report.html").unlink(missing_ok=True)  # It would describe another model.
    else:
        from tfdpsc.evaluation import run_report

        labels, results = runner.get(state.test_scores).read()
        assert state.evaluation is not None
        found = runner.get(state.evaluation).properties
        card = run_report.render(
            summary,
            results if len(labels) else {},
            sealed,
            found.get("reliability", ()),
            found["effects"],
        )
        with files.atomic_write(folder / "report.html", files.OWNER_ONLY) as file:
            file.write(card.encode())
    options = {k: "inf" if v == math.inf else v for k, v in settings.options().items()}
    content, version = {**manifest, "options": options}, _GATED if state.gates else 1
    files.write_json(runner.root / _MANIFEST, content, files.OWNER_ONLY, version)
    return summary


def has_latest(output_dir: Path) -> bool:
    """Says whether a training has finished in this folder."""
    return any((output_dir / "pipeline" / name).exists() for name in (_MANIFEST, _PREVIOUS))


def latest(output_dir: Path) -> tuple[RunState, Settings]:
    """Opens the model that an output folder's top-level files describe."""
    path = output_dir / "pipeline" / _MANIFEST
    path = path if path.exists() else path.with_name(_PREVIOUS)
    if not path.exists():
        raise InputError(
            f"{output_dir} holds no finished run, or its pipeline folder is gone. Check the path. "
            "Repeat the command that made it if that broke off, or train with `tfdpsc run`."
        )
    last = files.read_json(path, _GATED)
    options = last["options"]
    if options.get("epsilon") == "inf":
        options["epsilon"] = math.inf
    return RunState.from_json(last["graph"], path.parent), Settings.of(options)


def _pushed_already(runner: Runner, manifest: dict[str, Any]) -> Path | None:
    """Returns the version that holds this very rule, where only the evaluation is new."""
    if not (runner.root / _MANIFEST).exists():
        return None
    last = files.read_json(runner.root / _MANIFEST, _GATED)
    version = runner.output_dir / "serving" / str(last["pushed"])
    is_same = all(last["graph"][k] == manifest["graph"][k] for k in ("decision", "test_is_public"))
    if not (is_same and last["ledger"] == manifest["ledger"] and version.is_dir()):
        return None
    is_recent = "model_keras_sha256" in report.read_report(version / report.REPORT_PATH)
    return version if is_recent else None


def _is_current(runner: Runner, manifest: dict[str, Any]) -> bool:
    """An earlier stage of the run that was published last leaves the files as they are, too."""
    if not (runner.root / _MANIFEST).exists():
        return False
    last = files.read_json(runner.root / _MANIFEST, _GATED)
    names = ["model.keras", "privacy.json", "summary.json"]
    names += ["report.html"] if last["graph"]["test_scores"] else []
    if not all((runner.output_dir / name).exists() for name in names):
        return False
    if "model_keras_sha256" not in report.read_report(runner.output_dir / "privacy.json"):
        return False  # The first release's model.keras holds a date.
    if (
        last["ledger"] != manifest["ledger"]
        or last["graph"]["models"] != manifest["graph"]["models"]
    ):
        return False
    if manifest["graph"]["decision"] is None:
        return True
    same_push = manifest["pushed"] in (None, last["pushed"])
    return last["graph"] == manifest["graph"] and last["unmet"] == manifest["unmet"] and same_push


def _summary(
    runner: Runner,
    state: RunState,
    settings: Settings,
    sealed: dict[str, Any],
    manifest: dict[str, Any],
) -> Summary:
    models = [runner.get(model) for model in state.models]
    speeds = [model["examples_per_second"] for model in models if model["examples_per_second"]]
    score = state.decision and runner.get(state.decision)["score"]
    evaluation = runner.get(state.evaluation).properties if state.evaluation else {}
    return {
        "format_version": 1,
        "warnings": evaluation.get("warnings", [_NOT_EVALUATED]),
        "method": candidates.method_of(score) if score else settings.method.method,
        "score": score,
        "threshold": (sealed["selection"] or {}).get("threshold"),
        "classes": list(runner.get(state.schema).schema.classes),
        "keras_pixel_range": stored_network.pixel_range(models[0].path / "network"),
        "unit": sealed["unit"],
        "privacy": sealed["privacy"],
        "training": {
            **sealed["training"],
            **models[0]["recipe"],
            "engine": models[0]["engine"],
            "last_step": models[0]["checkpoints"][-1],
        },
        "history": models[0].properties.get("history", {}),
        "device": _device(models[0].properties),
        "pate": sealed["pate"] and {**sealed["pate"], **models[0]["pate"]},
        "selection": sealed["selection"],
        "test": evaluation.get("test"),
        "methods": evaluation.get("methods", {}),
        "per_class": evaluation.get("per_class", {}),
        "subgroups": evaluation.get("subgroups", {}),
        "examples_per_second": len(speeds) / sum(1 / s for s in speeds) if speeds else None,
        "pushed_version": manifest["pushed"] and int(manifest["pushed"]),
        "unmet": manifest["unmet"],
    }


def _device(model: Mapping[str, Any]) -> dict[str, Any] | None:
    """Says where a model was trained, and how. The first releases did not record it."""
    if "device" not in model:
        return None
    how = {"count": model.get("replicas", 1), "engine": model["engine"], "xla": model["uses_xla"]}
    return model["device"] | how
