"""The privacy report. It holds public values and paid-for releases, and nothing else."""

import dataclasses
import functools
import hashlib
import json
import math
import platform
from collections.abc import Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import tfdpsc
from tfdpsc import files
from tfdpsc.privacy import accounting, tf_privacy
from tfdpsc.privacy.budget import Budget
from tfdpsc.privacy.events import BestOf, Part, Spend
from tfdpsc.privacy.report_text import UNITS, Report, name_accountant, render_text
from tfdpsc.privacy.settings import ACCOUNTANTS

FORMAT_VERSION = 3
REPORT_PATH = "assets.extra/privacy.json"
TEXT_PATH = "assets.extra/privacy.txt"
_PACKAGES = ("tensorflow", "keras", tf_privacy.NAME, "dp-accounting", "numpy", "cryptography")
PLAN_FIGURES = ("noise_multiplier", "sampling_prob", "steps", "l2_norm_clip", "expected_batch_size")
TEST_FILE_FACT = "the form of the test file, and that it shares no unit with the other splits"
# Verification requires these of the present format, so a change needs a new format version.
NOT_COVERED = (
    "summary.json, report.html, ledger.json, pipeline/ and the terminal's output, which hold "
    "exact figures, times or paths, and are for the data's owner only",
    "the dates that the file system gives to files",
    "settings, models or data chosen by hand after looking at the data or at test results",
    "uses of the same data that are not in this ledger",
    "whether a training or a calibration was refused before it began, since its input was "
    "malformed, was too poor to learn or certify from, or showed people who repeat, copies of "
    "records, scaling fitted to the data or rare names; and how long the run took",
    "the rounding of float32 in clipping and summing, and the tiny distance of the noise's "
    "samplers from the ideal distribution",
)
_SEVERAL_RECORDS = "a person with several records, whose loss grows with their number"
_version = functools.cache(metadata.version)


@dataclasses.dataclass(frozen=True)
class Privacy:
    """The headline figures. Without privacy both ε are None.

    PATE runs no DP-SGD: it has no steps, and the other figures of a plan are None.

    Attributes:
        epsilon: Covers everything in this model.
        ledger_epsilon: Adds the ledger's other spends. None if one of them had no privacy.
        steps: Charged for each run.
        runs: How many runs compose on the same unit.
        renyi_fallback: Whether the accountant is `pld`, and either ε rests on the Rényi bound
            because `pld` cannot count those spends.
    """

    private: bool
    epsilon: float | None
    ledger_epsilon: float | None
    delta: float
    accountant: str
    noise_multiplier: float | None
    sampling_prob: float | None
    steps: int
    l2_norm_clip: float | None
    expected_batch_size: float | None
    runs: int
    renyi_fallback: bool = False

    @classmethod
    def of(cls, budget: Budget, epsilon: float, ledger_epsilon: float) -> "Privacy":
        plan: dict[str, Any] = {name: getattr(budget.plan, name) for name in PLAN_FIGURES}
        spends = [Spend("", event, Part("")) for event in budget.training_events]
        return cls(
            private=math.isfinite(epsilon),
            epsilon=finite_or_none(epsilon),
            ledger_epsilon=finite_or_none(ledger_epsilon),
            delta=budget.delta,
            accountant=budget.accountant,
            runs=budget.runs,
            renyi_fallback=renyi_fallback(spends, [], budget.delta, budget.accountant),
            **(dict.fromkeys(plan, None) | {"steps": 0} if budget.aggregation else plan),
        )

    def __str__(self) -> str:
        if not self.private:
            return "NOT PRIVATE: this model has no privacy guarantee."
        accountant = name_accountant(self.accountant, self.renyi_fallback)
        text = f"ε = {self.epsilon:g} at δ = {self.delta:g} ({accountant})"
        if self.ledger_epsilon is None:
            return f"{text}; the ledger also holds a run that is NOT PRIVATE"
        if self.ledger_epsilon != self.epsilon:
            return f"{text}; ε = {self.ledger_epsilon:g} with the ledger's other spends"
        return text


def finite_or_none(epsilon: float) -> float | None:
    return epsilon if math.isfinite(epsilon) else None


def build_report(
    budget: Budget,
    spends: Sequence[Spend],
    other_spends: Sequence[Spend],
    *,
    unit: str,
    num_units: int,
    updates: Sequence[int],
    optimizers: Sequence[str] = (tf_privacy.NAME,),
    means: Mapping[str, int] | None = None,
    public: Sequence[str],
    selection: Mapping[str, Any] | None,
) -> dict[str, Any]:
    """Builds the report, less the hashes that `seal` adds.

    Args:
        budget: The model's plan.
        spends: All that this model depends on.
        other_spends: The rest of the ledger.
        unit: `record` or `person`.
        num_units: N.
        updates: For each member, the updates that its weights hold.
        optimizers: For each member, the library whose optimizer took its last step.
        means: The means that a run released in place of gradients, and the steps that each took.
        public: What was taken as public, besides N.
        selection: The method, threshold and certificate, all read from the paid-for release.
    """
    epsilons = {name: accounting.total_epsilon(spends, budget.delta, name) for name in ACCOUNTANTS}
    total = accounting.total_epsilon([*spends, *other_spends], budget.delta, budget.accountant)
    privacy = dataclasses.replace(
        Privacy.of(budget, epsilons[budget.accountant], total),
        renyi_fallback=renyi_fallback(spends, other_spends, budget.delta, budget.accountant),
    )
    replace_one = accounting.replace_one_epsilon(spends, budget.delta, budget.accountant)
    sampler = None if budget.aggregation else budget.plan.sampling
    has_library = tf_privacy.is_installed()
    versions = {"tfdpsc": tfdpsc.__version__, "python": platform.python_version()} | {
        name: None if name == tf_privacy.NAME and not has_library else _version(name)
        for name in _PACKAGES
    }
    return {
        "privacy": dataclasses.asdict(privacy),
        "target_epsilon": budget.target_epsilon,
        "unit": unit,
        "adjacency": adjacency(unit, budget.calibration.replace_one),
        "replace_one_epsilon": finite_or_none(replace_one),
        "sampler": sampler,
        "num_examples": num_units,
        "training": {
            "steps_charged": privacy.steps,
            "updates": list(updates),
            **({"means": dict(means)} if means else {}),
            "partitioned": budget.partitioned,
            "statistic_share": budget.plan.statistic_share,
            "clip_quantile": budget.plan.clip_quantile,
            "clip_share": budget.plan.clip_share,
            "insecure_seed": budget.insecure_seed is not None,
        },
        "pate": budget.aggregation and dataclasses.asdict(budget.aggregation),
        "spends": [spend.to_json() for spend in spends],
        "other_spends": [spend.to_json() for spend in other_spends],
        "epsilon_by_accountant": {name: finite_or_none(e) for name, e in epsilons.items()},
        "pld_falls_back": accounting.pld_falls_back(spends, budget.delta),
        "tensorflow_privacy_statement": excerpt(statement(privacy, sampler, spends), unit),
        "selection": selection,
        "public": [size_fact(num_units, unit), *public],
        "not_covered": [*NOT_COVERED, *[_SEVERAL_RECORDS] * (unit == "record")],
        "libraries": {
            "optimizer": " and ".join(sorted(set(optimizers))),
            "accounting": tf_privacy.NAME if has_library else "dp-accounting",
        },
        "versions": versions,
    }


def adjacency(unit: str, replace_one: bool) -> str:
    """Names how neighbouring data sets differ. N is public, so both have N units."""
    return f"replace one {unit}" if replace_one else f"zero out one {unit}"


def size_fact(num_units: int, unit: str) -> str:
    """Returns the sentence that declares N public."""
    return f"N = {num_units}, the number of {UNITS[unit]}"


def renyi_fallback(
    spends: Sequence[Spend], other_spends: Sequence[Spend], delta: float, accountant: str
) -> bool:
    """Returns `Privacy.renyi_fallback` for a model's spends and the rest of its ledger."""
    return accountant == "pld" and any(
        accounting.pld_falls_back(group, delta) for group in (spends, [*spends, *other_spends])
    )


def statement(privacy: Privacy, sampler: str | None, spends: Sequence[Spend]) -> str | None:
    """Returns tensorflow-privacy's own statement, which covers the training steps alone."""
    # For the winner of a search, it would leave out the cost of winning.
    is_tuned = any(isinstance(spend.event, BestOf) for spend in spends)
    q, batch = privacy.sampling_prob, privacy.expected_batch_size
    applies = privacy.private and sampler == "poisson" and not is_tuned
    if not (applies and q and batch and tf_privacy.is_installed()):
        return None
    return _statement(
        batch, q, privacy.steps * privacy.runs, privacy.noise_multiplier, privacy.delta
    )


@functools.lru_cache(typed=True)
def _statement(batch: float, q: float, steps: int, noise: float, delta: float) -> str | None:
    library = tf_privacy.load("analysis.compute_dp_sgd_privacy_lib")
    size = max(batch, float(f"{batch / q:.12g}"))
    # It rounds epochs up to whole steps, so stay just under the exact count.
    epochs = float(f"{(steps - 0.01) * q:.10g}")
    try:
        return library.compute_dp_sgd_privacy_statement(
            size, batch, epochs, noise, delta, used_microbatching=False
        )
    except ValueError:  # Its sums cancel under huge noise.
        return None


def excerpt(whole: str | None, unit: str) -> str | None:
    """Keeps the lines of tensorflow-privacy's statement that apply to this trainer.

    The rest is about shuffled batches, and about users with several examples. Where the unit is a
    person, each of its examples is a whole person, and its opening would deny that.
    """
    if whole is None:
        return None
    opening, scope, figures, *_ = whole.split("\n\n")
    poisson = "\n".join(line for line in figures.splitlines() if "once per epoch" not in line)
    return "\n\n".join([scope, poisson] if unit == "person" else [opening, scope, poisson]) + "\n"


def checksum(report: Report) -> str:
    """Hashes all of a report but the checksum itself."""
    content = {key: value for key, value in report.items() if key != "checksum"}
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def shipped_hashes(model_dir: Path) -> dict[str, str]:
    return {path: sha for path, sha in files.hash_tree(model_dir).items() if path != REPORT_PATH}


def seal(report: Report, model_dir: Path | None = None) -> dict[str, Any]:
    """Adds the checksum. Given a SavedModel, also hashes its files and writes the report in it."""
    sealed = {"format_version": FORMAT_VERSION, **report, "files": {}}
    if model_dir is not None:
        (model_dir / TEXT_PATH).parent.mkdir(exist_ok=True)
        (model_dir / TEXT_PATH).write_text(render_text(sealed), encoding="utf-8")
        sealed["files"] = shipped_hashes(model_dir)
    sealed["checksum"] = checksum(sealed)
    if model_dir is not None:
        files.write_json(model_dir / REPORT_PATH, sealed)
    return sealed


def read_report(path: Path) -> dict[str, Any]:
    """Reads a `privacy.json` of any format, as it was stored."""
    return files.read_json(path, newest_version=FORMAT_VERSION)
