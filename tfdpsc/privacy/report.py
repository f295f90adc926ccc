"""The privacy report. It holds public values and paid-for releases, and nothing else."""

import dataclasses
import hashlib
import importlib.metadata
import json
import math
import platform
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tfdpsc
from tfdpsc import files
from tfdpsc.privacy import accounting, tf_privacy
from tfdpsc.privacy.budget import Budget, VoteBudget
from tfdpsc.privacy.events import BestOf, Spend
from tfdpsc.privacy.report_text import name_accountant, render_text
from tfdpsc.privacy.settings import ACCOUNTANTS

FORMAT_VERSION = 3
REPORT_PATH = "assets.extra/privacy.json"
TEXT_PATH = "assets.extra/privacy.txt"
_PACKAGES = ("tensorflow", "keras", tf_privacy.NAME, "dp-accounting", "numpy", "cryptography")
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
        plan = None if isinstance(budget, VoteBudget) else budget.plan
        return cls(
            private=math.isfinite(epsilon),
            epsilon=finite_or_none(epsilon),
            ledger_epsilon=finite_or_none(ledger_epsilon),
            delta=budget.delta,
            accountant=budget.accountant,
            noise_multiplier=plan.noise_multiplier if plan else None,
            sampling_prob=plan.sampling_prob if plan else None,
            steps=plan.steps if plan else 0,
            l2_norm_clip=plan.l2_norm_clip if plan else None,
            expected_batch_size=plan.expected_batch_size if plan else None,
            runs=budget.runs,
            renyi_fallback=budget.accountant == "pld"
            and budget.private
            and budget.epsilon == dataclasses.replace(budget, accountant="rdp").epsilon,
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
    sampler = None if isinstance(budget, VoteBudget) else budget.plan.sampling
    not_covered = list(NOT_COVERED)
    if unit == "record":
        not_covered.append("a person with several records, whose loss grows with their number")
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
        "pate": dataclasses.asdict(budget.aggregation) if isinstance(budget, VoteBudget) else None,
        "spends": [spend.to_json() for spend in spends],
        "other_spends": [spend.to_json() for spend in other_spends],
        "epsilon_by_accountant": {name: finite_or_none(e) for name, e in epsilons.items()},
        "pld_falls_back": accounting.pld_falls_back(spends, budget.delta),
        "tensorflow_privacy_statement": excerpt(statement(privacy, sampler, spends), unit),
        "selection": selection,
        "public": [size_fact(num_units, unit), *public],
        "not_covered": not_covered,
        "libraries": {
            "optimizer": " and ".join(sorted(set(optimizers))),
            "accounting": tf_privacy.NAME if tf_privacy.is_installed() else "dp-accounting",
        },
        "versions": {
            "tfdpsc": tfdpsc.__version__,
            "python": platform.python_version(),
            **{name: _version(name) for name in _PACKAGES},
        },
    }


def _version(package: str) -> str | None:
    is_missing = package == tf_privacy.NAME and not tf_privacy.is_installed()
    return None if is_missing else importlib.metadata.version(package)


def adjacency(unit: str, replace_one: bool) -> str:
    """Names how neighbouring data sets differ. N is public, so both have N units."""
    return f"replace one {unit}" if replace_one else f"zero out one {unit}"


def size_fact(num_units: int, unit: str) -> str:
    """Returns the sentence that declares N public."""
    return f"N = {num_units}, the number of {'people' if unit == 'person' else 'records'}"


def renyi_fallback(
    spends: Sequence[Spend], other_spends: Sequence[Spend], delta: float, accountant: str
) -> bool:
    """Returns `Privacy.renyi_fallback` for a model's spends and the rest of its ledger."""
    return accountant == "pld" and any(
        accounting.pld_falls_back(group, delta) for group in (spends, [*spends, *other_spends])
    )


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


def statement(privacy: Privacy, sampler: str | None, spends: Sequence[Spend]) -> str | None:
    """Returns tensorflow-privacy's own statement, which covers the training steps alone."""
    # For the winner of a search, it would leave out the cost of winning.
    is_tuned = any(isinstance(spend.event, BestOf) for spend in spends)
    if not privacy.private or sampler != "poisson" or is_tuned or not tf_privacy.is_installed():
        return None
    library = tf_privacy.load("analysis.compute_dp_sgd_privacy_lib")
    q, batch = privacy.sampling_prob, privacy.expected_batch_size
    assert q and batch
    try:
        return library.compute_dp_sgd_privacy_statement(
            number_of_examples=max(batch, float(f"{batch / q:.12g}")),
            batch_size=batch,
            # It rounds epochs up to whole steps, so stay just under the exact count.
            num_epochs=float(f"{(privacy.steps * privacy.runs - 0.01) * q:.10g}"),
            noise_multiplier=privacy.noise_multiplier,
            delta=privacy.delta,
            used_microbatching=False,
        )
    except ValueError:  # Its sums cancel under huge noise.
        return None


def checksum(report: Mapping[str, Any]) -> str:
    """Hashes all of a report but the checksum itself."""
    content = {key: value for key, value in report.items() if key != "checksum"}
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def shipped_hashes(model_dir: Path) -> dict[str, str]:
    return {path: sha for path, sha in files.hash_tree(model_dir).items() if path != REPORT_PATH}


def seal(report: Mapping[str, Any], model_dir: Path | None = None) -> dict[str, Any]:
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
