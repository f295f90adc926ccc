"""A model's budget: one (ε, δ), turned into the noise of everything that reads the data."""

import bisect
import dataclasses
import itertools
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

from tfdpsc.errors import InputError, UnmetError, require_choice, require_count, require_positive
from tfdpsc.privacy import accounting
from tfdpsc.privacy import settings as families
from tfdpsc.privacy.accounting import MOST_NOISE, epsilon_of
from tfdpsc.privacy.charge import event_of
from tfdpsc.privacy.events import BestOf, Event, Gaussian, Part, Plan, Spend, event_from_json
from tfdpsc.privacy.ledger import LedgerState
from tfdpsc.privacy.pate import Aggregation
from tfdpsc.privacy.settings import (
    DEFAULT_EPSILON,
    ENSEMBLE_MODES,
    MOST_STEPS,
    PrivacySettings,
    SearchSpace,
)

MOST_MEMBERS = 100
_MOST_DISCOVERY_SHARE = 0.25  # of 1/σ²
_DISCOVERY_DELTA_SHARE = 1 / 200
_CLIP_COUNT_SHARE = 0.02
_LEAST_NOISE = 0.05


@dataclasses.dataclass(frozen=True)
class Budget:
    """How a model's budget is spent, where it is trained by DP-SGD.

    Discovery and training read the training split and compose in sequence. Calibration reads a
    split of its own, so it gets the whole ε again.

    Attributes:
        plan: What each member runs.
        members: How many models are trained.
        partitioned: Whether each member has a shard of its own.
        discovery: The release that finds undeclared classes and columns, if there is one.
        calibration: The release that thresholds are chosen from.
        target_epsilon: What was asked for; None where the noise was given or there is none.
        insecure_seed: Set where the randomness is seeded, which voids the guarantee.
    """

    plan: Plan
    members: int
    partitioned: bool
    discovery: Gaussian | None
    calibration: Gaussian
    delta: float
    accountant: str
    target_epsilon: float | None
    insecure_seed: int | None

    @property
    def learning(self) -> Plan | BestOf | Aggregation:
        """The mechanism that each member's weights are paid for by."""
        return self.plan

    @property
    def private(self) -> bool:
        """Whether there is any guarantee."""
        return self.calibration.noise_multiplier > 0 and self.insecure_seed is None

    @property
    def runs(self) -> int:
        """How many runs compose on one unit."""
        return 1 if self.partitioned else self.members

    @property
    def training_events(self) -> list[Event]:
        """All that a unit in the training split meets, as the ledger records it."""
        discovery = [event_of(self.discovery, self.private)] if self.discovery else []
        return [event_of(self.learning, self.private)] * self.runs + discovery

    @property
    def epsilon(self) -> float:
        """The ε of a unit in the training split. Calibration never costs more."""
        return accounting.epsilon_of(self.training_events, self.delta, self.accountant)

    def spend(
        self, purpose: str, mechanism: Plan | Gaussian | BestOf | Aggregation, part: Part
    ) -> Spend:
        """Returns the ledger's record of one of this budget's mechanisms."""
        return Spend(purpose, event_of(mechanism, self.private), part)

    def to_json(self) -> dict[str, Any]:
        """Returns one form for all three kinds of budget."""
        return {"search": None, "candidates": [], "aggregation": None, **dataclasses.asdict(self)}

    @staticmethod
    def from_json(stored: Mapping[str, Any]) -> "Budget":
        """Reads what `to_json` returned."""
        common: dict[str, Any] = {f.name: stored[f.name] for f in dataclasses.fields(Budget)}
        common |= {
            "plan": Plan(**stored["plan"]),
            "discovery": stored["discovery"] and Gaussian(**stored["discovery"]),
            "calibration": Gaussian(**stored["calibration"]),
        }
        if stored["search"]:
            search = cast(BestOf, event_from_json({"kind": BestOf.KIND, **stored["search"]}))
            candidates = tuple(Plan(**plan) for plan in stored["candidates"])
            return SearchBudget(**common, search=search, candidates=candidates)
        if stored["aggregation"]:
            return VoteBudget(**common, aggregation=Aggregation(**stored["aggregation"]))
        return Budget(**common)


@dataclasses.dataclass(frozen=True)
class SearchBudget(Budget):
    """The budget of a private search.

    Attributes:
        search: The one event that is charged in place of the plan's.
        candidates: The plans that its trials are drawn from.
    """

    search: BestOf
    candidates: tuple[Plan, ...]

    @property
    def learning(self) -> BestOf:
        return self.search


@dataclasses.dataclass(frozen=True)
class VoteBudget(Budget):
    """The budget of PATE. Its plan is the student's, which reads no private data.

    Attributes:
        aggregation: The teachers' noisy vote.
    """

    aggregation: Aggregation

    @property
    def learning(self) -> Aggregation:
        return self.aggregation


def split_budget(
    settings: PrivacySettings,
    num_units: int,
    *,
    train_fraction: float = 1.0,
    family: str = "imported",
    members: int = 1,
    mode: str = "composed",
    discovery_noise: float | None = None,
    statistic_share: float = 0.0,
    columns: float = 0,
) -> Budget:
    """Plans a model from public values alone.

    Args:
        settings: What the user asked for.
        num_units: N, which is taken as public.
        train_fraction: The nominal share of the training split. Its real size is never used.
        family: The kind of model, which picks the defaults.
        members: How many models to train.
        mode: `composed` calibrates one σ against all members' steps together. `partitioned`
            gives each member a disjoint shard and the whole budget.
        discovery_noise: The σ that schema discovery asks for, if it is needed.
        statistic_share: See `Plan`.
        columns: How many input columns a table has, where one with large features counts as more.
    """
    require_count("num_examples", num_units)
    require_count("ensemble_size", members, MOST_MEMBERS)
    require_choice("ensemble_mode", mode, ENSEMBLE_MODES)
    partitioned = mode == "partitioned" and members > 1
    runs = 1 if partitioned else members
    units = num_units * train_fraction / (members if partitioned else 1)
    delta, accountant = settings.delta_for(num_units), settings.accountant
    target = settings.target_epsilon
    noisy = target != math.inf

    def one_release(epsilon: float) -> Gaussian:
        return release_for(epsilon, delta, accountant, settings.replace_one)

    one_run = one_release(target or DEFAULT_EPSILON).noise_multiplier * math.sqrt(runs)
    shape = _noiseless_plan(settings, units, family, one_run, statistic_share, columns)

    def training(noise: float) -> list[Gaussian]:
        return [dataclasses.replace(shape.event, noise_multiplier=noise)] * runs

    noise = settings.noise_multiplier or 0.0
    scale = target or accounting.epsilon_of(training(noise), delta, accountant)
    if noisy and scale == math.inf:
        raise InputError(
            f"noise_multiplier = {noise:g} gives no finite epsilon. Raise it, or train without "
            "privacy with --epsilon=inf."
        )
    discovery = discovery_for(discovery_noise, one_release(scale), delta)
    others = [discovery] if discovery else []
    if noisy and target is not None:
        noise = calibrate_noise(lambda s: training(s) + others, target, delta, accountant)
    return Budget(
        plan=dataclasses.replace(shape, noise_multiplier=noise),
        members=members,
        partitioned=partitioned,
        discovery=discovery,
        calibration=one_release(accounting.epsilon_of(training(noise) + others, delta, accountant)),
        delta=delta,
        accountant=accountant,
        target_epsilon=target if noisy else None,
        insecure_seed=settings.insecure_seed,
    )


def release_for(epsilon: float, delta: float, accountant: str, replace_one: bool) -> Gaussian:
    """Returns the one Gaussian release that costs this whole budget."""

    def event(noise: float) -> Gaussian:
        return Gaussian(noise, replace_one=replace_one)

    if epsilon == math.inf:
        return event(0.0)
    return event(calibrate_noise(lambda s: [event(s)], epsilon, delta, accountant))


def discovery_for(wanted_noise: float | None, whole: Gaussian, delta: float) -> Gaussian | None:
    """Gives schema discovery the noise that it wants, unless that takes too much of `whole`."""
    if wanted_noise is None:
        return None
    least = whole.noise_multiplier / math.sqrt(_MOST_DISCOVERY_SHARE)
    noise = max(wanted_noise, least) if least else 0.0
    return dataclasses.replace(whole, noise_multiplier=noise, delta=delta * _DISCOVERY_DELTA_SHARE)


def _noiseless_plan(
    settings: PrivacySettings,
    units: float,
    family: str,
    run_noise: float,
    statistic_share: float,
    columns: float,
) -> Plan:
    """Fixes everything but σ. `run_noise` is that of one release with a run's whole budget."""
    if settings.sampling == "fixed":
        # These splits go by rank, so a part has at least this many.
        units = math.floor(units + 1e-6)
    batch = settings.batch_size or min(units, families.batch_size(family, units, run_noise > 0))
    if not 0 < batch <= units * (1 + 1e-9):
        raise InputError(
            f"batch_size = {batch} is more than the {units:,.0f} records that one model is "
            f"expected to train on. Use --batch_size={max(1, math.floor(units))} or less."
        )
    q = min(1.0, batch / units)
    if settings.sampling == "shuffle":
        q = 1 / round(1 / q)
        batch = q * units
    epochs = settings.epochs
    if settings.sampling == "shuffle" and epochs is None and settings.steps is None:
        epochs = families.shuffled_epochs(family, units, batch, run_noise)
    if epochs is not None:
        steps = max(1, math.ceil(min(epochs / q - 1e-9, MOST_STEPS + 1)))
        require_count("The number of steps that --epochs comes to", steps, MOST_STEPS)
    else:
        steps = settings.steps or families.steps(family, units, batch, run_noise)
    adapts = settings.clip_quantile is not None
    usual_clip = families.l2_norm_clip(family, units, run_noise, columns)
    clip = settings.l2_norm_clip or (usual_clip if run_noise or adapts else None)
    shares = (settings.sampling, settings.clip_quantile, _CLIP_COUNT_SHARE if adapts else 0.0)
    return Plan(q, steps, clip, 0.0, batch, statistic_share, *shares)


def calibrate_noise(
    events_for: Callable[[float], Sequence[Event]], epsilon: float, delta: float, accountant: str
) -> float:
    """Returns the least σ at which the reported ε of `events_for(σ)` is in target."""
    require_positive("epsilon", epsilon)
    noise = least_noise(lambda s: epsilon_of(events_for(s), delta, accountant) <= epsilon)
    if noise is None:
        raise InputError(
            f"No amount of noise reaches epsilon = {epsilon:g} under the {accountant} accountant. "
            "Raise --epsilon, or try --accountant=pld."
        )
    return noise


def least_noise(suffices: Callable[[float], bool]) -> float | None:
    """Returns a σ that was seen to suffice and is within 0.02% of the least, if there is one."""
    high = 4.0
    while not suffices(high):
        high *= 4
        if high > MOST_NOISE:
            return None
    while high / 2 >= _LEAST_NOISE and suffices(high / 2):
        high /= 2
    low = high / 2
    while high / low > 1.0002:
        middle = math.sqrt(low * high)
        low, high = (low, middle) if suffices(middle) else (middle, high)
    return high


VALIDATION_SHARE = 0.1  # Of the training split, on which a private search scores its trials.
_SCORE_NOISE_FACTOR = 2.0  # More than a trial's budget allows, so that it is never the worst.
# The default noise, as a share of the teachers. It seldom overturns a near-unanimous vote.
_NOISE_PER_TEACHER = {"confident": 1 / 6, "gnmax": 1 / 6, "lnmax": 1 / 8, "sparse_vector": 1 / 320}
_CHECKS_PER_ANSWER, _CHECK_NOISE_RATIO, _THRESHOLD_SHARE = 1.5, 3.0, 0.5
_UNSTABLE_DELTA_SHARE = 0.5
_MOST_QUERIES = 5000
_FEWEST_USEFUL_ANSWERS = 20
_LOG = logging.getLogger(__name__)
_TRIM, _MOST_TRIMS = 0.95, 60


def candidate_plans(settings: PrivacySettings, space: SearchSpace, **data: Any) -> list[Plan]:
    """Returns a plan for each point of the space. Each costs the settings' ε on its own."""
    usual = split_budget(settings, **data).plan
    batch, is_timed = round(usual.expected_batch_size), settings.steps or settings.epochs
    batches = space.batch_sizes or ({batch} if settings.batch_size else {max(1, batch // 2), batch})
    counts = space.step_counts or ({usual.steps} if is_timed else {usual.steps, 2 * usual.steps})
    clips: Any = space.l2_norm_clips or {usual.l2_norm_clip}
    if not (space.l2_norm_clips or settings.l2_norm_clip) and usual.l2_norm_clip:
        clips.add(4 * usual.l2_norm_clip)
    variants = (
        dataclasses.replace(settings, batch_size=b, steps=n, epochs=None, l2_norm_clip=c)
        for b, n, c in itertools.product(sorted(batches), sorted(counts), sorted(clips))
    )
    return [split_budget(variant, **data).plan for variant in variants]


def plan_search(
    settings: PrivacySettings,
    space: SearchSpace,
    num_units: int,
    train_fraction: float,
    family: str,
    discovery_noise: float | None,
    columns: float = 0,
) -> SearchBudget:
    """Scales all candidates' noise together until the whole search costs the target ε."""
    target = settings.target_epsilon
    if target is None or target == math.inf or settings.accountant == "pld":
        raise InputError(
            "A private search needs a finite --epsilon and the rdp or moments accountant. To "
            "search without privacy, give the data as --public_data."
        )
    data: dict[str, Any] = {"num_units": num_units, "family": family, "columns": columns}
    whole = split_budget(
        settings, train_fraction=train_fraction, discovery_noise=discovery_noise, **data
    )
    # A search costs about twice one trial, so start from plans for half the budget.
    half = dataclasses.replace(settings, epsilon=target / 2)
    plans = candidate_plans(
        half, space, train_fraction=train_fraction * (1 - VALIDATION_SHARE), **data
    )
    score = release_for(target / 2, whole.delta, whole.accountant, settings.replace_one)

    def scaled(factor: float) -> tuple[tuple[Plan, ...], BestOf]:
        noisier = tuple(
            dataclasses.replace(plan, noise_multiplier=plan.noise_multiplier * factor)
            for plan in plans
        )
        score_noise = score.noise_multiplier * factor * _SCORE_NOISE_FACTOR
        events = (
            *dict.fromkeys(p.event for p in noisier),
            dataclasses.replace(score, noise_multiplier=score_noise),
        )
        return noisier, BestOf(events, space.trials)

    others = [whole.discovery] if whole.discovery else []
    factor = calibrate_noise(
        lambda f: [scaled(f)[1], *others], target, whole.delta, whole.accountant
    )
    candidates, search = scaled(factor)
    return SearchBudget(
        **{**vars(whole), "plan": candidates[-1]}, search=search, candidates=candidates
    )


def plan_pate(
    settings: PrivacySettings,
    mechanism: str,
    teachers: int,
    max_answers: int | None,
    *,
    num_units: int,
    num_public: int | None,
    discovery_noise: float | None,
) -> VoteBudget:
    """Returns a budget whose `plan` is the student's, which reads no private data.

    `num_public` is the number of rows to label, or None where queries come one by one.
    """
    target, accountant = settings.target_epsilon, settings.accountant
    if target is None or settings.sampling != "poisson" or settings.clip_quantile:
        raise InputError(
            "PATE takes epsilon, and not DP-SGD's noise_multiplier, sampling or clip_quantile. "
            "Leave those out."
        )
    delta = settings.delta_for(num_units)
    whole = release_for(target, delta, accountant, replace_one=False)
    discovery = discovery_for(discovery_noise, whole, delta)
    others = [discovery] if discovery else []
    most = num_public or max(_MOST_QUERIES, math.ceil(_CHECKS_PER_ANSWER * (max_answers or 0)))

    def plan(answers: int, noise: float) -> Aggregation:
        if mechanism == "sparse_vector":
            queries, event_delta = min(most, _MOST_QUERIES), delta * _UNSTABLE_DELTA_SHARE
            return Aggregation(mechanism, teachers, queries, answers, noise, delta=event_delta)
        if mechanism != "confident":
            return Aggregation(mechanism, teachers, answers, answers, noise)
        checks = min(most, math.ceil(_CHECKS_PER_ANSWER * answers))
        check = (_CHECK_NOISE_RATIO * noise, _THRESHOLD_SHARE * teachers)
        return Aggregation(mechanism, teachers, checks, answers, noise, *check)

    def overspends(answers: int) -> bool:
        event = plan(answers, _NOISE_PER_TEACHER[mechanism] * teachers).event
        return accounting.epsilon_of([event, *others], delta, accountant) > target

    affordable = bisect.bisect_left(range(1, min(most, _MOST_QUERIES) + 1), True, key=overspends)
    answers, noise = min(max_answers or max(affordable, 1), most), 0.0
    if target < math.inf:
        # Calibrated as a multiple, since the search takes σ to be near 1.
        scale = 1.0 if mechanism == "sparse_vector" else math.sqrt(answers)
        noise = scale * calibrate_noise(
            lambda s: [plan(answers, scale * s).event, *others], target, delta, accountant
        )
    aggregation = plan(answers, noise)
    if mechanism == "sparse_vector":
        is_hopeless = aggregation.least_distance >= teachers / 2
    else:
        is_hopeless = max_answers is None and affordable < min(_FEWEST_USEFUL_ANSWERS, most)
    if is_hopeless:
        raise UnmetError(
            f"At epsilon = {target:g} the noise would drown the votes of {teachers} teachers. "
            "Nothing was spent. PATE needs hundreds of teachers, and so tens of thousands of "
            "records: raise --teachers or --epsilon, or use `tfdpsc run`."
        )
    plain = dataclasses.replace(settings, epsilon=math.inf, delta=None, l2_norm_clip=None)
    return VoteBudget(
        plan=split_budget(plain, num_public or num_units).plan,
        members=1,
        partitioned=False,
        discovery=discovery,
        calibration=whole,
        delta=delta,
        accountant=accountant,
        target_epsilon=target if target < math.inf else None,
        insecure_seed=settings.insecure_seed,
        aggregation=aggregation,
    )


def largest_next_epsilon(state: LedgerState) -> float:
    """Returns the largest --epsilon that `within_grant` is sure to fit, for a run on new splits."""
    limit = state.limit
    if limit == math.inf or not state.entries or state.delta is None:
        return limit
    if state.epsilon >= limit:
        return 0.0
    spends, delta = [entry.spend for entry in state.entries.values()], state.delta

    def release(noise: float) -> Gaussian:
        return Gaussian(noise, replace_one=spends[0].event.replace_one)

    def fits(noise: float) -> bool:
        extra = Spend("next", release(noise), Part("next", unit=spends[0].part.unit))
        return accounting.total_epsilon([*spends, extra], delta, state.accountant) <= limit

    noise = least_noise(fits)
    if noise is None:
        return 0.0
    # A run's events are not one Gaussian, so leave a little room.
    return 0.97 * accounting.epsilon_of([release(noise)], delta, state.accountant)


def within_grant(
    plan: Callable[[PrivacySettings], Budget], settings: PrivacySettings, ledger: LedgerState
) -> Budget:
    """Plans a run, and lowers its ε a little where that keeps `largest_next_epsilon`'s promise.

    Two runs of one ε can add different amounts to a total, as their Rényi curves differ. A run
    that asks for more than was promised is left as it is, for the ledger to refuse.
    """
    ledger.drop_orphans()
    budget, asked = plan(settings), settings.target_epsilon
    if asked is None or _fits(budget, ledger) or asked > largest_next_epsilon(ledger):
        return budget
    for trims in range(1, _MOST_TRIMS):
        trimmed = plan(dataclasses.replace(settings, epsilon=asked * _TRIM**trims))
        if _fits(trimmed, ledger):
            _LOG.warning(
                "This run takes ε = %.3g, and not %g, to fit its ledger.", trimmed.epsilon, asked
            )
            return trimmed
    return budget


def _fits(budget: Budget, ledger: LedgerState) -> bool:
    spends = [entry.spend for entry in ledger.entries.values()]
    if ledger.limit == math.inf or not spends or not budget.private:
        return True
    train, calibration = (Part("next", unit=spends[0].part.unit).shard(n, 2) for n in (0, 1))
    spends += [Spend("next", event, train) for event in budget.training_events]
    spends.append(Spend("next", budget.calibration, calibration))
    totals = (
        accounting.total_epsilon(spends, budget.delta, a)
        for a in {budget.accountant, ledger.accountant}
    )
    return min(totals) <= ledger.limit
