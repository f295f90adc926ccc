"""The verification of a shipped report, which needs neither the data nor TensorFlow.

Anybody can redo a report's checksums. What cannot be redone is agreement between its figures, its
spends and what it says was done, so every claim that follows from others is derived here again.
"""

import contextlib
import dataclasses
import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tfdpsc import files
from tfdpsc.errors import InputError, UnmetError
from tfdpsc.privacy import accounting, report, tf_privacy
from tfdpsc.privacy.events import COHORT_STRIDE, MEANS, BestOf, Gaussian, Part, Plan, Spend, is_same
from tfdpsc.privacy.pate import Aggregation
from tfdpsc.privacy.report import Privacy
from tfdpsc.privacy.report_text import UNITS, Report, exclusions, render_text
from tfdpsc.privacy.settings import ACCOUNTANTS

_GRAPH, _KERAS, _REPORT = "saved_model.pb", "model.keras", "privacy.json"
_KERAS_HASH = "model_keras_sha256"
_TOLERANCE = 1e-4  # The last digits differ between builds of SciPy.
_STATEMENT_ROUNDING = 0.005  # It has three decimals, and calls a tiny ε zero.
_LEARNING = ("training", "tuning", "labelling")  # Any other spend is one release from a split.
# What a report says of its last training, and its `history` of each earlier one.
OF_A_TRAINING = ("privacy", "training", "pate", "sampler", "num_examples", "target_epsilon")
_NAMES_A_CLASS = {"risk": False, "class_risk": True, "precision": True, "set_coverage": False}
_SECOND_NOT_COVERED = (
    *report.NOT_COVERED[:4],
    "whether a training or a calibration was refused before it began, since its input was "
    "malformed or too poor to learn or certify from, and how long the run took",
    "the gap between floating-point noise and the ideal Gaussian",
)
_NOT_COVERED_BY_FORMAT = {1: (), 2: _SECOND_NOT_COVERED}
_BEYOND_REACH = (
    "who wrote the report: nothing is signed, so compare the checksum with the owner's",
    "that the weights came from the stated training, with fresh noise and clipping",
    "that N, the unit and the spends are true, and that no spend was left out",
    "that what is taken as public is public, and that held-out data shares no unit with training",
    "that the model applies the stated rule, and that the certificates hold",
)


def verify(model_dir: Path, keras_file: Path | None = None) -> dict[str, Any]:
    """Returns a model's report if it agrees with itself and with the files at hand.

    Args:
        model_dir: One version's folder, or an output folder.
        keras_file: The `model.keras`, where it is not in the output folder of `model_dir`.

    Raises:
        UnmetError: With every point on which it does not.
    """
    report_file, saved_model, weights = _locate(model_dir, keras_file)
    problems: list[str] = []
    try:
        stored = report.read_report(report_file)
        if stored["checksum"] != report.checksum(stored):
            problems.append(f"{report_file} was changed after it was written")
        if saved_model:
            problems.extend(_saved_model_problems(stored, saved_model))
        if weights and _KERAS_HASH in stored and files.sha256_of(weights) != stored[_KERAS_HASH]:
            problems.append(f"{weights} is not the model that the report describes")
        problems.extend(contradictions(stored))
    except (LookupError, TypeError, ValueError, ArithmeticError, AttributeError) as error:
        problems.append(f"the report cannot be recomputed: {error}")
    if problems:
        raise UnmetError(
            f"{model_dir} FAILED verification. Do not rely on it; ask for a new copy.\n"
            + "\n".join(f"  - {problem}" for problem in problems)
        )
    if keras_file and _KERAS_HASH not in stored:
        raise InputError(
            f"This report holds no hash of {_KERAS}, so {keras_file} cannot be checked. Leave "
            "--keras_file out, or ask the owner to export the model again."
        )
    return stored


def _locate(model_dir: Path, keras_file: Path | None) -> tuple[Path, Path | None, Path | None]:
    """Returns the report's file and, where they are at hand, its version's folder and model.keras.

    An output folder and a version go together if their reports do.
    """
    if keras_file and not keras_file.is_file():
        raise InputError(f"There is no file {keras_file}. Check --keras_file.")
    if any((model_dir / name).is_file() for name in (report.REPORT_PATH, _GRAPH)):
        report_file, output = model_dir / report.REPORT_PATH, model_dir.resolve().parent.parent
        if (output / _KERAS).is_file() and _is_same(report_file, output / _REPORT):
            keras_file = keras_file or output / _KERAS
        return report_file, model_dir, keras_file
    report_file, keras_file = model_dir / _REPORT, keras_file or model_dir / _KERAS
    if not (report_file.is_file() and keras_file.is_file()):
        raise InputError(
            f"{model_dir} holds no model with a report. Give one version's folder, such as "
            f"out/serving/1, or an output folder with {_REPORT} and {_KERAS}."
        )
    versions = sorted(model_dir.glob("serving/[0-9]*"))
    same = [version for version in versions if _is_same(report_file, version / report.REPORT_PATH)]
    return report_file, same[-1] if same else None, keras_file


def verdict(model_dir: Path, keras_file: Path | None = None) -> str:
    """Verifies a model, and returns its report's text with what was and was not checked."""
    stored = verify(model_dir, keras_file)
    _, saved_model, weights = _locate(model_dir, keras_file)
    checked, unchecked = ["the figures recompute", "the report agrees with itself"], []
    if saved_model:
        checked.append(f"{len(stored['files'])} files match in {saved_model}")
    else:
        unchecked.append("any SavedModel: no version in serving/ carries this report")
    if _KERAS_HASH not in stored:
        unchecked.append(f"{_KERAS}: this report holds no hash of it")
    elif weights:
        checked.append(f"{weights} matches")
    else:
        unchecked.append(f"{_KERAS}: none was found beside this report. Name it with --keras_file")
    if stored["tensorflow_privacy_statement"] and not tf_privacy.is_installed():
        unchecked.append("the words of tensorflow-privacy's statement, as it is not installed here")
    lines = [render_text(stored), f"VERIFIED: {'; '.join(checked)}."]
    lines += [f"WARNING: {warning}" for warning in _warnings(stored)]
    lines.append(f"Checksum, to compare with the owner's privacy.json: {stored['checksum']}")
    lines += ["\nThis cannot check:", *(f"  - {point}" for point in [*unchecked, *_BEYOND_REACH])]
    return "\n".join(lines)


def _warnings(stored: Report) -> Iterator[str]:
    """Yields where a report that verifies promises less than its headline."""
    if not stored["privacy"]["private"]:
        yield "The model is NOT PRIVATE."
        return
    yield from exclusions(stored)
    if (target := stored["target_epsilon"]) and stored["privacy"]["epsilon"] > target:
        yield f"ε is above its target of {target:g}. See the held-out data under 'Taken as public'."
    if stored["format_version"] == 1:
        yield (
            "This report has format 1. The bytes of such an export can hold counters and dates "
            "that the claim does not cover. CHANGELOG.md says how to export it again for free. N "
            "is public, so where the text adds or removes a unit, the claim holds for zeroing out "
            "its contribution. Of tensorflow-privacy's statement, only the Poisson line applies."
        )
        spends = [Spend.from_json(spend) for spend in stored["spends"]]
        if accounting.pld_falls_back(spends, stored["privacy"]["delta"]):
            yield "The pld figure falls back on rdp, as pld cannot count all these spends."


def _is_same(first: Path, second: Path) -> bool:
    with contextlib.suppress(InputError):  # A report that cannot be read is no match.
        return report.read_report(first) == report.read_report(second)
    return False


def _saved_model_problems(stored: Report, model_dir: Path) -> Iterator[str]:
    claimed, actual = stored["files"], report.shipped_hashes(model_dir)
    for path in sorted({*claimed, *actual, _GRAPH, report.TEXT_PATH}):
        if path not in actual:
            yield f"{path} is missing"
        elif path not in claimed:
            yield f"{path} was added"
        elif actual[path] != claimed[path]:
            yield f"{path} was altered"
    text = model_dir / report.TEXT_PATH
    if text.is_file() and text.read_bytes() != render_text(stored).encode():
        yield f"{report.TEXT_PATH} does not say what {_REPORT} says"
    if stored["selection"] is None:
        yield "a served model has a threshold, and the report states none"


def contradictions(stored: Report) -> Iterator[str]:
    """Yields a sentence for each contradiction. A report with parts missing raises instead."""
    privacy = Privacy(**stored["privacy"])
    spends = [Spend.from_json(spend) for spend in stored["spends"]]
    for check in (_epsilon_problems, _claim_problems, _statement_problems):
        yield from check(stored, privacy, spends)
    yield from _chain_problems(stored, spends)
    yield from _unpaid_problems(stored, {spend.purpose for spend in spends})
    if stored["selection"] is not None:
        yield from _selection_problems(stored["selection"])


def _chain_problems(stored: Report, spends: list[Spend]) -> Iterator[str]:
    """Checks the first run and each update against its own spends, as if it stood alone."""
    cohorts: dict[int, list[Spend]] = {}
    for spend in spends:
        part, start = spend.part, spend.part.cohort * COHORT_STRIDE
        moved = dataclasses.replace(part, low=part.low - start, high=part.high - start)
        cohorts.setdefault(part.cohort, []).append(Spend(spend.purpose, spend.event, moved))
    trained = {spend.part.cohort for spend in spends if spend.purpose in _LEARNING}
    trainings = {earlier["cohort"]: earlier for earlier in stored.get("history", [])[:-1]}
    trainings[max(trained, default=0)] = stored
    if trainings.keys() != trained or 0 not in trained:
        yield "no spend pays for the weights, or for those of a version that they started from"
        return
    if len({spend.part.partition for spend in spends}) > 1:
        yield "the spends are not under one split key"
    for cohort, paid in cohorts.items():
        learning = [spend for spend in paid if spend.purpose in _LEARNING]
        # The training split always begins at 0, and ends here.
        edge = min(max((spend.part.high for spend in learning), default=0.0), 1.0)
        if learning:
            yield from _learning_problems(trainings[cohort], learning, edge)
        for spend in paid:
            if spend.purpose not in _LEARNING:
                yield from _release_problems(stored, spend, edge)


def _epsilon_problems(stored: Report, privacy: Privacy, spends: list[Spend]) -> Iterator[str]:
    delta, accountant = privacy.delta, privacy.accountant
    others = [Spend.from_json(spend) for spend in stored["other_spends"]]
    total, by_accountant = accounting.total_epsilon, stored["epsilon_by_accountant"]
    claims = [
        ("epsilon", privacy.epsilon, total(spends, delta, accountant)),
        ("ledger_epsilon", privacy.ledger_epsilon, total(spends + others, delta, accountant)),
        *((f"{n} epsilon", by_accountant[n], total(spends, delta, n)) for n in ACCOUNTANTS),
    ]
    if by_accountant.keys() != set(ACCOUNTANTS):
        yield "an epsilon is given for an unknown accountant"
    if stored["format_version"] > 1:
        bound = accounting.replace_one_epsilon(spends, delta, accountant)
        claims.append(("replace_one_epsilon", stored["replace_one_epsilon"], bound))
        if (privacy.renyi_fallback, stored["pld_falls_back"]) != (
            report.renyi_fallback(spends, others, delta, accountant),
            accounting.pld_falls_back(spends, delta),
        ):
            yield "it misstates where pld falls back on rdp"
    elif {"replace_one_epsilon", "pld_falls_back"} & stored.keys():
        yield "it claims format 1, and holds keys of a later format"
    for name, claimed, actual in claims:
        if not math.isclose(math.inf if claimed is None else claimed, actual, rel_tol=_TOLERANCE):
            yield f"{name} is given as {claimed}, but the spends come to {actual:g}"
    is_beyond_pld = any(s.event.replace_one or isinstance(s.event, BestOf) for s in spends)
    if accountant == "pld" and is_beyond_pld:
        yield "the headline names the pld accountant, which counts no search and no fixed batches"


def _claim_problems(stored: Report, privacy: Privacy, spends: list[Spend]) -> Iterator[str]:
    unit, size, target = stored["unit"], stored["num_examples"], stored["target_epsilon"]
    if privacy.private != (privacy.epsilon is not None):
        yield "`private` contradicts epsilon"
    if privacy.private and stored["training"]["insecure_seed"]:
        yield "it is called private, but its noise was seeded"
    if privacy.private and target is not None:
        # Held-out data that repeats the training data is charged on top of the target.
        planned = [spend for spend in spends if spend.part.low > 0 or spend.part.high <= 1]
        spent = accounting.total_epsilon(planned, privacy.delta, privacy.accountant)
        if not spent <= target * (1 + _TOLERANCE):
            yield "epsilon is above its target"
    if not 0 < privacy.delta * size < 1:
        yield "delta is not below 1/N"
    if unit not in UNITS or any(spend.part.unit != unit for spend in spends):
        yield "the unit of privacy is not that of the spends"
    elif report.size_fact(size, unit) not in stored["public"]:
        yield "N is not the one that is declared public"
    required = _NOT_COVERED_BY_FORMAT.get(stored["format_version"], report.NOT_COVERED)
    if not set(required) <= set(stored["not_covered"]):
        yield "the list of what is not covered was shortened"
    replace_one = stored["sampler"] == "fixed"
    adjacency = report.adjacency(unit, replace_one)
    if stored["format_version"] == 1:
        adjacency = adjacency.replace("zero out", "add or remove")
    if stored["adjacency"] != adjacency or any(s.event.replace_one != replace_one for s in spends):
        yield "the adjacency is not that of the spends"


def _statement_problems(stored: Report, privacy: Privacy, spends: list[Spend]) -> Iterator[str]:
    """Without tensorflow-privacy, its statement's figure can be checked, but not its words."""
    quoted = stored["tensorflow_privacy_statement"]
    if not stored["versions"][tf_privacy.NAME]:
        if quoted is not None:
            yield "it quotes tensorflow-privacy, and was made without it"
    elif tf_privacy.is_installed():
        statement = report.statement(privacy, stored["sampler"], spends)
        if stored["format_version"] > 1:
            statement = report.excerpt(statement, stored["unit"])
        if quoted != statement:
            yield "tensorflow-privacy gives another statement"
    elif quoted is not None:
        sigma, q = stored["privacy"]["noise_multiplier"], stored["privacy"]["sampling_prob"]
        training = Gaussian(sigma, q, privacy.steps * privacy.runs)
        least = accounting.statement_epsilon(training, privacy.delta) - _STATEMENT_ROUNDING
        figures = [float(x) for x in re.findall(r"Epsilon [^:]*: +(\S+)", quoted)]
        if not figures or not all(figure >= least for figure in figures):
            yield "the statement from tensorflow-privacy understates the training's epsilon"


def _learning_problems(stored: Report, runs: list[Spend], edge: float) -> Iterator[str]:
    """Checks the spends that paid for the weights. The training split ends at `edge`."""
    privacy, training = Privacy(**stored["privacy"]), stored["training"]
    count = len(runs) if training["partitioned"] else 1
    shards = [Part("", 0.0, edge).shard(index % count, count) for index in range(len(runs))]
    edges = [(run.part.low, run.part.high) for run in runs]
    if not np.allclose(sorted(edges), sorted((one.low, one.high) for one in shards), 0, 1e-12):
        yield f"the {runs[0].purpose} spend is not on one training split, or on its equal shards"
    if stored["pate"] is not None:
        if [run.purpose for run in runs] != ["labelling"] or stored["sampler"] or privacy.steps:
            yield "it describes both PATE and DP-SGD"
        elif privacy.private and not is_same(runs[0].event, Aggregation(**stored["pate"]).event):
            yield "the labelling spend does not match the stated noise and caps"
        return
    plan = Plan(
        **{name: getattr(privacy, name) for name in report.PLAN_FIGURES},
        **{name: training[name] for name in ("statistic_share", "clip_quantile", "clip_share")},
        sampling=stored["sampler"],
    )
    is_charged = all(
        run.purpose == ("tuning" if isinstance(run.event, BestOf) else "training")
        and plan.event in getattr(run.event, "candidates", [run.event])
        for run in runs
    )
    if len(runs) != len(training["updates"]) or (privacy.private and not is_charged):
        yield "the training spends do not match the stated σ, q and steps"
    if privacy.runs != len(runs) // count:
        yield "the number of runs does not match the training spends"
    if training["steps_charged"] != privacy.steps or max(training["updates"]) > privacy.steps:
        yield "more steps were made than were charged"
    means = training.get("means", {})
    if means.keys() - set(MEANS) or sum(means.values()) >= privacy.steps > 0:
        yield "the means that it released are not among the steps that were charged"
    nominal = stored["num_examples"] * (runs[0].part.high - runs[0].part.low)
    # A search trains on part of its split only, and fixed batches round the split's size down.
    slack = nominal if runs[0].purpose == "tuning" else float(stored["sampler"] == "fixed")
    implied = plan.expected_batch_size / plan.sampling_prob
    if not (nominal - slack) * (1 - 1e-6) <= implied <= nominal * (1 + 1e-6):
        yield "q does not follow from N and the expected batch size"


def _release_problems(stored: Report, spend: Spend, edge: float) -> Iterator[str]:
    """A release on the wrong part, or with a sampling rate, would count for less than it costs.

    The training split ends at `edge`.
    """
    event, span = spend.event, (spend.part.low, spend.part.high)
    is_test_file = span == (2, 3) and report.TEST_FILE_FACT in stored["public"]
    is_in_place = {
        "schema discovery": span == (0, edge),
        "head count": span == (0, edge),
        "calibration": _may_calibrate(spend.part, edge, stored["public"]),
        "testing": is_test_file or (spend.part.low >= edge and spend.part.high == 1),
    }
    if spend.purpose not in is_in_place:
        yield f"a spend has the unknown purpose {spend.purpose!r}"
    elif not is_in_place[spend.purpose]:
        yield f"the {spend.purpose} spend is on the wrong part of the data"
    if not isinstance(event, Gaussian) or event.sampling_prob != 1:
        yield f"the {spend.purpose} spend is not a Gaussian release from a whole split"
    if spend.purpose == "schema discovery" and stored["privacy"]["private"] and not event.delta:
        yield "the schema discovery spend leaves out the δ of its threshold"


def _may_calibrate(part: Part, edge: float, public: list[str]) -> bool:
    """Says whether `part` is the split after training, or held-out data that is declared so.

    Held-out data lies beyond 1, and reaches back over the splits that it may repeat.
    """
    if part.high <= 1:
        return part.low == edge
    declared = [fact for fact in public if "held-out calibration" in fact]
    if part.low >= 1:
        return any("shares no" in fact for fact in declared)
    return bool(declared) and not 0 < part.low < edge


def _unpaid_problems(stored: Report, purposes: set[str]) -> Iterator[str]:
    """What a model learns besides its weights is paid for, or is declared public."""
    public = stored["public"]
    if "schema discovery" not in purposes:
        # An imported model's outputs can fix the classes.
        if not any("class names" in fact or "model's architecture" in fact for fact in public):
            yield "the classes are neither declared public nor paid for by schema discovery"
        is_declared = any("schema" in fact or fact == "which columns are text" for fact in public)
        if "the column names" in public and not is_declared:
            yield "the columns' encodings are neither declared public nor paid for by discovery"
    is_public = any("calibration" in fact and "NO protection" in fact for fact in public)
    if stored["selection"] is not None and not is_public and "calibration" not in purposes:
        yield "there is a threshold, but no calibration spend and no public calibration data"


def _selection_problems(selection: Mapping[str, Any]) -> Iterator[str]:
    """Yields the points on which a selection's certificates contradict it, or each other."""
    risk, confidence = selection["target_risk"], selection["confidence"]
    promises = selection.get("certificates", [])
    if (promises or risk is not None) and not 0 < (confidence or 0) < 1:
        yield "the certificates' confidence is not a probability"
    if risk is not None and not 0 < risk < 1:
        yield "the target risk is not a probability"
    if "certificates" not in selection:  # In format 1, the risk was the only one.
        return
    of_answers = [one for one in promises if one["kind"] != "set_coverage"]
    has_stakes = selection.get("costs") or selection.get("class_shares")
    if bool(of_answers or selection.get("costs")) == (selection["target_coverage"] is not None):
        yield "it aims at both a coverage and a certificate, or at neither"
    if (of_answers == promises) != (selection.get("set_threshold") is None):
        yield "there are candidates without a certificate, or the reverse"
    for one in promises:
        is_whole = _NAMES_A_CLASS.get(one["kind"]) == (one["class"] is not None)
        if not (is_whole and 0 < one["bound"] < 1):
            yield "a certificate has an unknown kind, the wrong class or an impossible bound"
    if {p["bound"] for p in promises if p["kind"] == "risk"} != {risk} - {None}:
        yield "the certified risk is not the target risk"
    by_class = any(one["class"] is not None or one["subgroup"] for one in of_answers)
    has_thresholds = selection["rule"] in ("rule_in", "rule_out")
    is_suited = by_class == has_thresholds or (has_thresholds and has_stakes)
    if not is_suited or has_thresholds != bool(selection["class_thresholds"]):
        yield "the certificates are not of the kind that the stated rule gives"
