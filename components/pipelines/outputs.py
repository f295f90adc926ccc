"""The files at the top of an output folder."""

import dataclasses
import hashlib
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tfdpsc import files
from tfdpsc.components.budget_splitter import budget_of
from tfdpsc.components.example_gen import has_own_test
from tfdpsc.components.orchestration.runner import Runner
from tfdpsc.components.orchestration.settings import Settings
from tfdpsc.components.pipelines.run_state import Graph
from tfdpsc.components.schema_gen import schema_of
from tfdpsc.components.scorer import scores_of
from tfdpsc.components.thresholder import decision_of
from tfdpsc.errors import InputError
from tfdpsc.models import stored
from tfdpsc.privacy.plan import Plan
from tfdpsc.privacy.reporting import report
from tfdpsc.selection import candidates

Summary = dict[str, Any]
_MANIFEST = "latest.json"


def privacy_report(runner: Runner, graph: Graph) -> dict[str, Any]:
    """Reports the spends that the graph's artifacts record, beside the rest of the ledger."""
    examples, models = runner.get(graph.examples), [runner.get(model) for model in graph.models]
    spends = {t: s for end in graph.ends() for t, s in runner.get(end).spends.items()}
    entries = {**runner.account.own().entries, **runner.account.widest().entries}
    later = [runner.get(source) for source in (graph.methods, graph.release) if source]
    public = [fact for source in (examples, models[0], *later) for fact in source["public_facts"]]
    if graph.test_is_public:
        # The first release could also make a random part of the private file public.
        origin = ", from a file of its own" if has_own_test(examples) else ""
        public.append(f"the test split{origin}: its records have NO protection")
    decision = graph.decision and decision_of(runner.get(graph.decision))
    built = report.build_report(
        dataclasses.replace(budget_of(runner.get(graph.budget)), plan=Plan(**models[0]["plan"])),
        list(spends.values()),
        [entry.spend for entry in entries.values() if entry.id not in spends],
        unit=examples["unit"],
        num_units=examples["num_units"],
        updates=[model["updates"] for model in models],
        public=list(dict.fromkeys(public)),
        selection=dataclasses.asdict(decision) if decision else None,
    )
    return {**built, "model_keras_sha256": hashlib.sha256(_model_keras(runner, graph)).hexdigest()}


def _model_keras(runner: Runner, graph: Graph) -> bytes:
    return stored.shareable_model(runner.get(graph.models[0]).path / "network")


def publish(
    runner: Runner,
    graph: Graph,
    settings: Settings,
    unmet: Sequence[str] = (),
    pushed: Path | None = None,
) -> Summary:
    """Writes model.keras, privacy.json, summary.json and report.html, unless they are current."""
    folder, addresses = runner.output_dir, graph.to_json(runner)
    state = {"graph": addresses, "unmet": list(unmet), "pushed": pushed and pushed.name}
    state["ledger"] = sorted(runner.account.own().entries)
    if _is_current(runner, state):
        return files.read_json(folder / "summary.json")
    (runner.root / _MANIFEST).unlink(missing_ok=True)

    if pushed:
        sealed = report.read_report(pushed / report.REPORT_PATH)
    else:
        sealed = report.seal(privacy_report(runner, graph))
    summary = _summary(runner, graph, settings, sealed, state)
    with files.atomic_write(folder / "model.keras") as file:
        file.write(_model_keras(runner, graph))
    files.write_json(folder / "privacy.json", sealed)
    files.write_json(folder / "summary.json", summary, files.OWNER_ONLY)
    if graph.test_scores is None:
        (folder / "report.html").unlink(missing_ok=True)  # It would describe another model.
    else:
        from tfdpsc.evaluation import run_report

        labels, results = scores_of(runner.get(graph.test_scores))
        with files.atomic_write(folder / "report.html", files.OWNER_ONLY) as file:
            file.write(run_report.render(summary, results if len(labels) else {}, sealed).encode())
    options = {k: "inf" if v == math.inf else v for k, v in settings.options().items()}
    files.write_json(runner.root / _MANIFEST, {**state, "options": options}, files.OWNER_ONLY)
    return summary


def latest(output_dir: Path) -> tuple[Graph, Settings]:
    """Opens the model that an output folder's top-level files describe."""
    path = output_dir / "pipeline" / _MANIFEST
    if not path.exists():
        raise InputError(
            f"{output_dir} holds no finished run, or its pipeline folder is gone. Check the path, "
            "or finish the run."
        )
    manifest = files.read_json(path)
    options = manifest["options"]
    if options.get("epsilon") == "inf":
        options["epsilon"] = math.inf
    return Graph.from_json(manifest["graph"], path.parent), Settings.of(options)


def _is_current(runner: Runner, state: dict[str, Any]) -> bool:
    """An earlier stage of the run that was published last leaves the files as they are, too."""
    if not (runner.root / _MANIFEST).exists():
        return False
    last = files.read_json(runner.root / _MANIFEST)
    names = ["model.keras", "privacy.json", "summary.json"]
    names += ["report.html"] if last["graph"]["test_scores"] else []
    if not all((runner.output_dir / name).exists() for name in names):
        return False
    if "model_keras_sha256" not in report.read_report(runner.output_dir / "privacy.json"):
        return False  # The first release's model.keras holds a date.
    if last["ledger"] != state["ledger"] or last["graph"]["models"] != state["graph"]["models"]:
        return False
    if state["graph"]["decision"] is None:
        return True
    same_push = state["pushed"] in (None, last["pushed"])
    return last["graph"] == state["graph"] and last["unmet"] == state["unmet"] and same_push


def _summary(
    runner: Runner, graph: Graph, settings: Settings, sealed: dict[str, Any], state: dict[str, Any]
) -> Summary:
    models = [runner.get(model) for model in graph.models]
    speeds = [model["examples_per_second"] for model in models if model["examples_per_second"]]
    score = graph.decision and runner.get(graph.decision)["score"]
    evaluation = runner.get(graph.evaluation).properties if graph.evaluation else {}
    return {
        "format_version": 1,
        "method": candidates.method_of(score) if score else settings.method.method,
        "score": score,
        "threshold": (sealed["selection"] or {}).get("threshold"),
        "classes": list(schema_of(runner.get(graph.schema)).classes),
        "privacy": sealed["privacy"],
        "training": {
            **sealed["training"],
            **models[0]["recipe"],
            "engine": models[0]["engine"],
        },
        "pate": sealed["pate"] and {**sealed["pate"], **models[0]["pate"]},
        "selection": sealed["selection"],
        "test": evaluation.get("test"),
        "methods": evaluation.get("methods", {}),
        "per_class": evaluation.get("per_class", {}),
        "examples_per_second": len(speeds) / sum(1 / s for s in speeds) if speeds else None,
        "pushed_version": state["pushed"] and int(state["pushed"]),
        "unmet": state["unmet"],
    }
