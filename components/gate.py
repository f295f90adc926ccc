"""A run before the gate: its verdict, and the served version that it is held against."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from tfdpsc.components.artifacts import ChosenRule, ModelBlessing
from tfdpsc.components.run import Run
from tfdpsc.components.scorer import methods_of
from tfdpsc.data.records import Records
from tfdpsc.data.schema import Schema
from tfdpsc.errors import InputError
from tfdpsc.evaluation import gate
from tfdpsc.selection.release import Release
from tfdpsc.selection.rules import rule_of

_ALMOST_NONE = 0.2  # Of the answers, or of the rejections, that a fair sample would get.
_FEWEST_EXPECTED = 20
_LEAST_SHARE, _LEAST_SHARE_UNCOMPARED = 0.5, 0.9  # Of the skill that the served version had.


def verdict(run: Run) -> gate.Verdict | None:
    """Returns the gate's verdict, if the run has a release that holds the model's skill."""
    if not (releases := _releases(run)) or not releases[0].skill:
        return None
    assert run.release is not None
    incumbent, served = run.release["incumbent"], run.served
    if served and served.models[0].token not in (incumbent["model"], run.models[0].token):
        # It was never compared with what is served now.
        releases = [
            dataclasses.replace(one, skill=one.skill and {"candidate": one.skill["candidate"]})
            for one in releases
        ]
        incumbent = described(None, run)
    return gate.judge(releases, run.rule, run.examples["unit"], incumbent)


def stated(run: Run) -> dict[str, Any] | None:
    """Returns the privacy report's `gate`."""
    if not (result := verdict(run)) or not run.rule:
        return None
    figures = gate.figures(_releases(run), run.rule)
    is_public = run.test_is_public and figures["source"] == "test"
    return {
        **figures,
        **({"source": "public test"} if is_public else {}),
        "skill": result.skill.interval(least=-1),
        "problems": result.problems,
        "pushed_anyway": bool(result.problems) and run.settings.limits.push_anyway,
    }


def objections(gates: Iterable[ModelBlessing], decision: ChosenRule | None) -> Iterator[str]:
    """Yields why a script's blessings forbid a push. None has blessed a rule that it never saw."""
    for blessing in gates:
        name = blessing["component"]
        if blessing["decision"] in (None, decision and decision.token):
            yield from (f"{name} blocks the push: {problem}" for problem in blessing["problems"])
        else:
            yield (
                f"The launch script's {name} has not seen this decision rule. Give the target to "
                "the script's Calibrator, and run the script again."
            )


def _releases(run: Run) -> list[Release]:
    if run.release is None:
        return []
    releases = [run.release.content]
    if run.test_release:
        test = run.test_release.content
        is_same = run.methods and run.test_release["methods"] == run.methods.token
        # With other settings the scores mean something else, but the logits do not.
        releases.append(test if is_same else dataclasses.replace(test, counts={}))
    return releases


def _predecessor(run: Run) -> Run | None:
    """Returns the model that this one would replace, if it does the same job."""
    if (other := run.served or run.parent) is None:
        return None
    mine, theirs = run.schema.schema, other.schema.schema
    return other if mine.label == theirs.label and {*theirs.classes} & {*mine.classes} else None


def incumbent_of(run: Run) -> Run | None:
    """Returns that model, if it can also be run on the same records."""
    other = _predecessor(run)
    return other if other and _takes_inputs_of(other.schema.schema, run.schema.schema) else None


def _takes_inputs_of(schema: Schema, other: Schema) -> bool:
    names = [{column.name for column in one.columns} for one in (schema, other)]
    if names[0]:
        return names[0] <= names[1]
    return all(getattr(schema, n) == getattr(other, n) for n in ("input_shape", "dtype", "arrays"))


def described(incumbent: Run | None, run: Run) -> dict[str, Any]:
    """Returns what `gate.judge` takes of the run's predecessor, which may be the `incumbent`."""
    if (other := _predecessor(run)) is None:
        return {"model": None}
    result = verdict(other) if other.release and other.release.is_done else None
    return {
        "model": other.models[0].token,
        "version": other.version,
        "skill": result and result.skill.low,
        # Where both are measured on the same records, that shows a smaller loss.
        "least_share": _LEAST_SHARE if incumbent else _LEAST_SHARE_UNCOMPARED,
    }


def logits_of(incumbent: Run | None, run: Run, records: Records) -> list[np.ndarray]:
    """Lists the incumbent's logits for the run's classes, if it has other weights than the run."""
    if incumbent is None or incumbent.models[0].token == run.models[0].token:
        return []
    logits = _scored(incumbent, records, incumbent.names[0]).logits
    indices = incumbent.schema.schema.label_indices(run.schema.schema.classes)
    return [np.where(indices >= 0, logits[:, indices], -np.inf)]


def _scored(run: Run, records: Records, score: str) -> Any:
    return run.selector().score_records(records, {score: method_of(run, score)})[1][score]


def method_of(run: Run, score: str) -> Any:
    """Returns what computes one of a trained model's scores."""
    return (run.methods or methods_of(run)).build(run.selector())[score]


def require_replaceable(run: Run, schema: Schema) -> None:
    """Refuses to pay for a successor of a version that it cannot be held against, or follow."""
    if (served := run.served or run.parent) is None:
        return
    try:
        verdict(served), method_of(served, served.names[0])
    except InputError as error:
        raise InputError(
            f"The new model must be compared with the served one, which cannot be loaded: {error} "
            "Or move that version out of the serving folder."
        ) from error
    classes = served.schema.schema.classes
    lost = [name for name, at in zip(classes, schema.label_indices(classes), strict=True) if at < 0]
    if 0 < len(lost) < len(classes) and run.budget["family"] == "imported":
        raise InputError(
            f"The served version has the class {lost[0]!r}, and this model has no output for it, "
            "so clients would get other numbers for the rest. Give the model an output for each "
            "served class and name them all in --classes, or give another --output_dir."
        )


def is_superseded(run: Run) -> bool:
    """Says whether the served version has been updated from this very model since."""
    served = None if run.settings.limits.push_anyway else run.served
    if served is None or served.cohort <= run.cohort:
        return False
    return all(model.token in served.spends for model in run.models)


def sample_is_fair(run: Run) -> None:
    """Refuses to pay for a later file of only the inputs that were rejected, or only the others."""
    if run.release is None or run.release.is_done or run.settings.limits.push_anyway:
        return
    examples = run.holder("calibration")
    if not (run.held_out or run.parent) or examples.charges & run.charged.keys():
        return
    served = run.served or run.parent or run.last
    if not (served and (decision := served.rule)):
        return
    if not _takes_inputs_of(served.schema.schema, run.examples.declared()):
        return
    scores = _scored(served, examples.split("calibration"), decision.score)
    decided = rule_of(decision).apply(scores.logits, scores.score)
    is_answered, coverage = decided["accepted"], decision.estimated_coverage
    # An update is for data that has drifted, which may truly lie all on one side.
    if run.parent and not _is_cut_off(decided["score"], decision.threshold):
        return
    sides = {"answers": (is_answered, coverage), "rejects": (~is_answered, 1 - coverage)}
    for what, (rows, usual) in sides.items():
        if usual * len(rows) >= _FEWEST_EXPECTED and rows.mean() < _ALMOST_NONE * usual:
            raise InputError(
                f"The served model {what} only {rows.mean():.0%} of these records, and "
                f"{usual:.0%} of those that it was calibrated on. So they seem to have been picked "
                "by its own decisions, and a rule that is chosen on them would be wrong for all "
                "other inputs. Draw a random sample of all inputs, whatever the model did with "
                "them, and have each labelled. If this is such a sample, give --push_anyway."
            )


def _is_cut_off(scores: np.ndarray, threshold: float) -> bool:
    """Says whether the scores crowd up to the threshold from one side, and end there."""
    distances = np.log(scores + 1e-30) - np.log(threshold + 1e-30)
    is_rejected = distances > 0
    is_many = is_rejected == (is_rejected.mean() > 0.5)
    many, few = np.abs(distances[is_many]), np.abs(distances[~is_many])
    # Under an even density, this much holds a twenty-fifth of the many.
    near = np.quantile(many, 0.2) / 5
    return np.sum(many <= near) > max(len(many) / 70, 5 * np.sum(few <= near))
