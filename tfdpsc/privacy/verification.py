"""The verification of a shipped report, which needs neither the data nor TensorFlow.

Anybody can redo a report's checksums. What cannot be redone is agreement between its figures, its
spends and what it says was done, so every claim that follows from others is derived here again.
"""

import collections
import contextlib
import dataclasses
import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tfdpsc import files, upgrade
from tfdpsc.errors import InputError, UnmetError
from tfdpsc.privacy import accounting, report, report_text, tf_privacy
from tfdpsc.privacy.events import COHORT_STRIDE, MEANS, BestOf, Gaussian, Part, Plan, Spend, is_same
from tfdpsc.privacy.pate import Aggregation
from tfdpsc.privacy.settings import ACCOUNTANTS

_GRAPH, _KERAS, _REPORT = "saved_model.pb", "model.keras", "privacy.json"
_KERAS_HASH = "model_keras_sha256"
_TOLERANCE = 1e-4  # The last digits differ between builds of SciPy.
_STATEMENT_ROUNDING = 0.005  # It has three decimals, and calls a tiny ε zero.
# What a model's spends can be for: learning its weights, or one release from a whole split.
_LEARNING = ("training", "tuning", "labelling")
_RELEASES = ("schema discovery", "head count", "calibration", "testing")
# What a report says of its last training, and its `history` of each earlier one.
OF_A_TRAINING = ("privacy", "training", "pate", "sampler", "num_examples", "target_epsilon")
_SINCE_FORMAT_2 = {"replace_one_epsilon", "pld_falls_back"}
_BEYOND_REACH = (
    "who wrote the report: nothing is signed, so compare the checksum with the owner's",
    "that the weights came from the stated training, with fresh noise and clipping",
    "that N, the unit and the spends are true, and that no spend was left out",
    "that what is taken as public is public, and that held-out data shares no unit with training",
    "that the model applies the stated rule, and that the certificates hold",
)


@dataclasses.dataclass(frozen=True)
class Shipment:
    """A report, and those of the files that it describes which are at hand.

    Attributes:
        report_file: A `privacy.json`.
        saved_model: The version's folder.
        keras_file: The `model.keras`.
    """

    report_file: Path
    saved_model: Path | None
    keras_file: Path | None


def verify(model_dir: Path, keras_file: Path | None = None) -> dict[str, Any]:
    """Returns a model's report if it agrees with itself and with the files at hand.

    Args:
        model_dir: One version's folder, or an output folder.
        keras_file: The `model.keras`, where it is not in the output folder of `model_dir`.

    Raises:
        UnmetError: With every point on which it does not.
    """
    shipment = locate(model_dir, keras_file)
    problems: list[str] = []
    stored: dict[str, Any] = {}
    try:
        stored = report.read_report(shipment.report_file)
        if stored["checksum"] != report.checksum(stored):
            problems.append(f"{shipment.report_file} was changed after it was written")
        if shipment.saved_model:
            problems.extend(_saved_model_problems(stored, shipment.saved_model))
        weights = shipment.keras_file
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


def locate(model_dir: Path, keras_file: Path | None = None) -> Shipment:
    """Finds a report's files. An output folder and a version go together if their reports do."""
    if keras_file and not keras_file.is_file():
        raise InputError(f"There is no file {keras_file}. Check --keras_file.")
    if any((model_dir / name).is_file() for name in (report.REPORT_PATH, _GRAPH)):
        report_file, output = model_dir / report.REPORT_PATH, model_dir.resolve().parent.parent
        if (output / _KERAS).is_file() and _is_same(report_file, output / _REPORT):
            keras_file = keras_file or output / _KERAS
        return Shipment(report_file, model_dir, keras_file)
    report_file, keras_file = model_dir / _REPORT, keras_file or model_dir / _KERAS
    if not (report_file.is_file() and keras_file.is_file()):
        raise InputError(
            f"{model_dir} holds no model with a report. Give one version's folder, such as "
            f"out/serving/1, or an output folder with {_REPORT} and {_KERAS}."
        )
    versions = sorted(model_dir.glob("serving/[0-9]*"))
    same = [version for version in versions if _is_same(report_file, version / report.REPORT_PATH)]
    return Shipment(report_file, same[-1] if same else None, keras_file)


def checked(stored: Mapping[str, Any], shipment: Shipment) -> list[str]:
    """Lists what a verification that passed has checked."""
    points = ["the figures recompute", "the report agrees with itself"]
    if shipment.saved_model:
        points.append(f"{len(stored['files'])} files match in {shipment.saved_model}")
    if shipment.keras_file and _KERAS_HASH in stored:
        points.append(f"{shipment.keras_file} matches")
    return points


def warnings(stored: Mapping[str, Any]) -> list[str]:
    """Lists where a report that verifies promises less than its headline."""
    if not stored["privacy"]["private"]:
        return ["The model is NOT PRIVATE."]
    lines = report_text.exclusions(stored)
    if (target := stored["target_epsilon"]) and stored["privacy"]["epsilon"] > target:
        lines.append(
            f"ε is above its target of {target:g}. See the held-out data under 'Taken as public'."
        )
    lines += upgrade.report_warnings(stored)
    if "pld_falls_back" not in stored:
        spends = [Spend.from_json(spend) for spend in stored["spends"]]
        if accounting.pld_falls_back(spends, stored["privacy"]["delta"]):
            lines.append("The pld figure falls back on rdp, as pld cannot count all these spends.")
    return lines


def unchecked(stored: Mapping[str, Any], shipment: Shipment) -> list[str]:
    """Lists what this verification could not check, and then what none can."""
    points = []
    if _KERAS_HASH not in stored:
        points.append(f"{_KERAS}: this report holds no hash of it")
    elif not shipment.keras_file:
        points.append(f"{_KERAS}: none was found beside this report. Name it with --keras_file")
    if not shipment.saved_model:
        points.append("any SavedModel: no version in serving/ carries this report")
    if stored["tensorflow_privacy_statement"] and not tf_privacy.is_installed():
        points.append("the words of tensorflow-privacy's statement, as it is not installed here")
    return [*points, *_BEYOND_REACH]


def _is_same(first: Path, second: Path) -> bool:
    with contextlib.suppress(InputError):  # A report that cannot be read is no match.
        return report.read_report(first) == report.read_report(second)
    return False


def _saved_model_problems(stored: Mapping[str, Any], model_dir: Path) -> Iterator[str]:
    claimed, actual = stored["files"], report.shipped_hashes(model_dir)
    for path in sorted({*claimed, *actual, _GRAPH, report.TEXT_PATH}):
        if path not in actual:
            yield f"{path} is missing"
        elif path not in claimed:
            yield f"{path} was added"
        elif actual[path] != claimed[path]:
            yield f"{path} was altered"
    text = model_dir / report.TEXT_PATH
    if text.is_file() and text.read_bytes() != report_text.render_text(stored).encode():
        yield f"{report.TEXT_PATH} does not say what {_REPORT} says"
    if stored["selection"] is None:
        yield "a served model has a threshold, and the report states none"


def contradictions(stored: Mapping[str, Any]) -> Iterator[str]:
    """Yields a sentence for each contradiction. A report with parts missing raises instead."""
    privacy = report.Privacy(**stored["privacy"])
    spends = [Spend.from_json(spend) for spend in stored["spends"]]
    others = [Spend.from_json(spend) for spend in stored["other_spends"]]
    yield from _epsilon_problems(stored, privacy, spends, others)
    yield from _claim_problems(stored, privacy, spends)
    yield from _statement_problems(stored, privacy, spends)
    yield from _chain_problems(stored, spends)
    yield from _unpaid_problems(stored, {spend.purpose for spend in spends})


def _chain_problems(stored: Mapping[str, Any], spends: list[Spend]) -> Iterator[str]:
    """Checks the first run and each update against its own spends, as if it stood alone."""
    cohorts = collections.defaultdict(list)
    for spend in spends:
        part, start = spend.part, spend.part.cohort * COHORT_STRIDE
        part = dataclasses.replace(part, low=part.low - start, high=part.high - start)
        cohorts[spend.part.cohort].append(dataclasses.replace(spend, part=part))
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
        if learning:
            stated = trainings[cohort]
            check = _training_problems if stated["pate"] is None else _pate_problems
            yield from check(stated, report.Privacy(**stated["privacy"]), learning)
        yield from _release_problems(
            stored, paid, _training_split(learning).high if learning else 0
        )


def _epsilon_problems(
    stored: Mapping[str, Any], privacy: report.Privacy, spends: list[Spend], others: list[Spend]
) -> Iterator[str]:
    delta, accountant = privacy.delta, privacy.accountant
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
    elif _SINCE_FORMAT_2 & stored.keys():
        yield "it claims format 1, and holds keys of a later format"
    for name, claimed, actual in claims:
        if not math.isclose(math.inf if claimed is None else claimed, actual, rel_tol=_TOLERANCE):
            yield f"{name} is given as {claimed}, but the spends come to {actual:g}"
    if accountant == "pld" and any(
        spend.event.replace_one or isinstance(spend.event, BestOf) for spend in spends
    ):
        yield "the headline names the pld accountant, which counts no search and no fixed batches"


def _claim_problems(
    stored: Mapping[str, Any], privacy: report.Privacy, spends: list[Spend]
) -> Iterator[str]:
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
    if report.size_fact(size, unit) not in stored["public"]:
        yield "N is not the one that is declared public"
    if unit not in ("record", "person") or any(spend.part.unit != unit for spend in spends):
        yield "the unit of privacy is not that of the spends"

    replace_one = stored["sampler"] == "fixed"
    adjacency = upgrade.adjacency_words(stored, report.adjacency(unit, replace_one))
    if not set(upgrade.required_limits(stored, report.NOT_COVERED)) <= set(stored["not_covered"]):
        yield "the list of what is not covered was shortened"
    if stored["adjacency"] != adjacency or any(s.event.replace_one != replace_one for s in spends):
        yield "the adjacency is not that of the spends"


def _statement_problems(
    stored: Mapping[str, Any], privacy: report.Privacy, spends: list[Spend]
) -> Iterator[str]:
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


def _training_problems(
    stored: Mapping[str, Any], privacy: report.Privacy, runs: list[Spend]
) -> Iterator[str]:
    training = stored["training"]
    names = ("sampling_prob", "steps", "l2_norm_clip", "noise_multiplier", "expected_batch_size")
    plan = Plan(
        **{name: getattr(privacy, name) for name in names},
        **{name: training[name] for name in ("statistic_share", "clip_quantile", "clip_share")},
        sampling=stored["sampler"],
    )
    is_tuned = runs[0].purpose == "tuning"
    is_charged = all(
        run.purpose == ("tuning" if isinstance(run.event, BestOf) else "training")
        and plan.event in getattr(run.event, "candidates", [run.event])
        for run in runs
    )
    if len(runs) != len(training["updates"]) or (privacy.private and not is_charged):
        yield "the training spends do not match the stated σ, q and steps"
    split, count = _training_split(runs), len(runs) if training["partitioned"] else 1
    shards = [split.shard(index % count, count) for index in range(len(runs))]
    edges = [(run.part.low, run.part.high) for run in runs]
    if not np.allclose(sorted(edges), sorted((one.low, one.high) for one in shards), 0, 1e-12):
        yield "the training spends are not on one training split, or on its equal shards"
    if privacy.runs != len(runs) // count:
        yield "the number of runs does not match the training spends"
    if training["steps_charged"] != privacy.steps or max(training["updates"]) > privacy.steps:
        yield "more steps were made than were charged"
    means = training.get("means", {})
    if means.keys() - set(MEANS) or sum(means.values()) >= privacy.steps > 0:
        yield "the means that it released are not among the steps that were charged"
    nominal = stored["num_examples"] * (runs[0].part.high - runs[0].part.low)
    # A search trains on part of its split only, and fixed batches round the split's size down.
    slack = nominal if is_tuned else 1.0 if stored["sampler"] == "fixed" else 0.0
    implied = plan.expected_batch_size / plan.sampling_prob
    if not (nominal - slack) * (1 - 1e-6) <= implied <= nominal * (1 + 1e-6):
        yield "q does not follow from N and the expected batch size"


def _pate_problems(
    stored: Mapping[str, Any], privacy: report.Privacy, votes: list[Spend]
) -> Iterator[str]:
    if [vote.purpose for vote in votes] != ["labelling"] or stored["sampler"] or privacy.steps:
        yield "it describes both PATE and DP-SGD"
    elif privacy.private and not is_same(votes[0].event, Aggregation(**stored["pate"]).event):
        yield "the labelling spend does not match the stated noise and caps"
    if votes[0].part != _training_split(votes):
        yield "the labelling spend is not on the training split"


def _training_split(learning: list[Spend]) -> Part:
    """The training split always begins at 0."""
    part = learning[0].part
    return Part(part.partition, 0.0, min(max(s.part.high for s in learning), 1.0), part.unit)


def _release_problems(stored: Mapping[str, Any], spends: list[Spend], edge: float) -> Iterator[str]:
    """A release on the wrong part, or with a sampling rate, would count for less than it costs.

    The training split ends at `edge`.
    """
    for spend in (spend for spend in spends if spend.purpose not in _LEARNING):
        event, part = spend.event, spend.part
        if spend.purpose not in _RELEASES:
            yield f"a spend has the unknown purpose {spend.purpose!r}"
            continue
        if not isinstance(event, Gaussian) or event.sampling_prob != 1:
            yield f"the {spend.purpose} spend is not a Gaussian release from a whole split"
        if spend.purpose == "schema discovery" and stored["privacy"]["private"] and not event.delta:
            yield "the schema discovery spend leaves out the δ of its threshold"
        if spend.purpose == "calibration":
            is_in_place = _may_calibrate(part, edge, stored["public"])
        elif spend.purpose == "testing":
            is_file = (part.low, part.high) == (2, 3) and report.TEST_FILE_FACT in stored["public"]
            is_in_place = is_file or (part.low >= edge and part.high == 1)
        else:
            is_in_place = (part.low, part.high) == (0, edge)
        if not is_in_place:
            yield f"the {spend.purpose} spend is on the wrong part of the data"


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


def _unpaid_problems(stored: Mapping[str, Any], purposes: set[str]) -> Iterator[str]:
    """What a model learns besides its weights is paid for, or is declared public."""
    public, selection = stored["public"], stored["selection"]
    # An imported model's outputs can fix the classes.
    has_classes = any("class names" in fact or "model's architecture" in fact for fact in public)
    if not has_classes and "schema discovery" not in purposes:
        yield "the classes are neither declared public nor paid for by schema discovery"
    is_declared = any("schema" in fact or fact == "which columns are text" for fact in public)
    has_encodings = "the column names" not in public or is_declared
    if not has_encodings and "schema discovery" not in purposes:
        yield "the columns' encodings are neither declared public nor paid for by schema discovery"
    if selection is None:
        return
    is_public = any("calibration" in fact and "NO protection" in fact for fact in public)
    if not is_public and "calibration" not in purposes:
        yield "there is a threshold, but no calibration spend and no public calibration data"
    risk, confidence = selection["target_risk"], selection["confidence"]
    if risk is not None and not (0 < risk < 1 and 0 < confidence < 1):
        yield "the certificate's risk or confidence is not a probability"
    if "certificates" in selection:
        yield from report_text.problems(selection)
