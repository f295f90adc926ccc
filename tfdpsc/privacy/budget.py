"""A model's budget: one (ε, δ), turned into the noise of everything that reads the data.

Every budget follows from public values alone. What is chosen here is charged, and so checked.
"""

import bisect
import dataclasses
import itertools
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tfdpsc.errors import InputError, UnmetError, require_choice, require_count, require_positive
from tfdpsc.privacy.accounting import MOST_NOISE, epsilon_of, total_epsilon
from tfdpsc.privacy.charge import Mechanism, event_of
from tfdpsc.privacy.events import BestOf, Event, Gaussian, Part, Plan, Spend, event_from_json
from tfdpsc.privacy.ledger import LedgerState
from tfdpsc.privacy.pate import Aggregation
from tfdpsc.privacy.settings import (
    DEFAULT_EPSILON,
    ENSEMBLE_MODES,
    MOST_STEPS,
    PrivacySettings,
    SearchSpace,
    defaults_of,
    usual_clip_norm,
)

_LOG = logging.getLogger(__name__)
MOST_MEMBERS = 100
_MOST_DISCOVERY_SHARE = 0.25  # of 1/σ²
_DISCOVERY_DELTA_SHARE = 1 / 200
_CLIP_COUNT_SHARE = 0.02
_LEAST_NOISE = 0.05
VALIDATION_SHARE = 0.1  # Of the training split, on which a private search scores its trials.
_SCORE_NOISE_FACTOR = 2.0  # More than a trial's budget allows, so that it is never the worst.
_MOST_QUERIES = 5000
_FEWEST_USEFUL_ANSWERS = 20
# The default noise, as a share of the teachers. It seldom overturns a near-unanimous vote.
_NOISE_PER_TEACHER = {"confident": 1 / 6, "gnmax": 1 / 6, "lnmax": 1 / 8, "sparse_vector": 1 / 320}
_CHECKS_PER_ANSWER, _CHECK_NOISE_RATIO, _THRESHOLD_SHARE = 1.5, 3.0, 0.5
_UNSTABLE_DELTA_SHARE = 0.5
_TRIM, _MOST_TRIMS = 0.95, 60


@dataclasses.dataclass(frozen=True)
class Budget:
    """How a model's budget is spent.

    Discovery and training read the training split and compose in sequence. Calibration reads a
    split of its own, so it gets the whole ε again.

    Attributes:
        plan: What each member runs. Under PATE it is the student's, which reads no private data.
        members: How many models are trained.
        partitioned: Whether each member has a shard of its own.
        discovery: The release that finds undeclared classes and columns, if there is one.
        calibration: The release that thresholds are chosen from.
        target_epsilon: What was asked for; None where the noise was given or there is none.
        insecure_seed: Set where the randomness is seeded, which voids the guarantee.
        search: For a private search, the one event that is charged in place of the plan's.
        candidates: The plans that its trials are drawn from.
        aggregation: For PATE, the teachers' noisy vote, which is charged in place of the plan.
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
    search: BestOf | None = None
    candidates: tuple[Plan, ...] = ()
    aggregation: Aggregation | None = None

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
        mechanisms = [self.search or self.aggregation or self.plan] * self.runs
        return [event_of(one, self.private) for one in [*mechanisms, self.discovery] if one]

    @property
    def epsilon(self) -> float:
        """The ε of a unit in the training split. Calibration never costs more."""
        return epsilon_of(self.training_events, self.delta, self.accountant)

    def spend(self, purpose: str, mechanism: Mechanism, part: Part) -> Spend:
        """Returns the ledger's record of one of this budget's mechanisms."""
        return Spend(purpose, event_of(mechanism, self.private), part)

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Budget":
        search = stored["search"]
        parts = {
            "plan": Plan(**stored["plan"]),
            "discovery": stored["discovery"] and Gaussian(**stored["discovery"]),
            "calibration": Gaussian(**stored["calibration"]),
            "search": search and event_from_json(**{"kind": BestOf.KIND, **search}),
            "candidates": tuple(Plan(**plan) for plan in stored["candidates"]),
            "aggregation": stored["aggregation"] and Aggregation(**stored["aggregation"]),
        }
        return cls(**{**stored, **parts})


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
    """Plans a model that is trained by DP-SGD.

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

    one_run = _release(target or DEFAULT_EPSILON, delta, settings).noise_multiplier
    shape = _shape(settings, units, family, one_run * math.sqrt(runs), columns)

    def training(noise: float) -> list[Gaussian]:
        return [dataclasses.replace(shape.event, noise_multiplier=noise)] * runs

    noise = settings.noise_multiplier or 0.0
    scale = target or epsilon_of(training(noise), delta, accountant)
    if noisy and scale == math.inf:
        raise InputError(
            f"noise_multiplier = {noise:g} gives no finite epsilon. Raise it, or train without "
            "privacy with --epsilon=inf."
        )
    discovery = _discovery(discovery_noise, _release(scale, delta, settings), delta)
    others = [discovery] if discovery else []
    if noisy and target is not None:
        noise = calibrate_noise(lambda s: training(s) + others, target, delta, accountant)
    spent = epsilon_of(training(noise) + others, delta, accountant)
    return Budget(
        plan=dataclasses.replace(shape, noise_multiplier=noise, statistic_share=statistic_share),
        members=members,
        partitioned=partitioned,
        discovery=discovery,
        calibration=_release(spent, delta, settings),
        delta=delta,
        accountant=accountant,
        target_epsilon=target if noisy else None,
        insecure_seed=settings.insecure_seed,
    )


def _release(epsilon: float, delta: float, settings: PrivacySettings) -> Gaussian:
    """Returns the one Gaussian release that costs this whole budget."""

    def event(noise: float) -> Gaussian:
        return Gaussian(noise, replace_one=settings.replace_one)

    if epsilon == math.inf:
        return event(0.0)
    return event(calibrate_noise(lambda s: [event(s)], epsilon, delta, settings.accountant))


def _discovery(wanted_noise: float | None, whole: Gaussian, delta: float) -> Gaussian | None:
    """Gives schema discovery the noise that it wants, unless that takes too much of `whole`."""
    if wanted_noise is None:
        return None
    least = whole.noise_multiplier / math.sqrt(_MOST_DISCOVERY_SHARE)
    noise = max(wanted_noise, least) if least else 0.0
    return dataclasses.replace(whole, noise_multiplier=noise, delta=delta * _DISCOVERY_DELTA_SHARE)


def _shape(asked: PrivacySettings, units: float, family: str, noise: float, columns: float) -> Plan:
    """Fixes everything but σ. `noise` is that of one release with a run's whole budget."""
    defaults, is_shuffled = defaults_of(family), asked.sampling == "shuffle"
    if asked.sampling == "fixed":
        # These splits go by rank, so a part has at least this many.
        units = math.floor(units + 1e-6)
    batch = asked.batch_size or defaults.batch_for(units, noise)
    if not 0 < batch <= units * (1 + 1e-9):
        raise InputError(
            f"batch_size = {batch} is more than the {units:,.0f} records that one model is "
            f"expected to train on. Use --batch_size={max(1, math.floor(units))} or less."
        )
    q = min(1.0, batch / units)
    if is_shuffled:
        q = 1 / round(1 / q)
        batch = q * units
    steps, epochs = asked.steps or defaults.steps_for(units, batch, noise), asked.epochs
    if is_shuffled and not (epochs or asked.steps):
        epochs = max(1, round(steps * batch / units))  # A part of one is charged as all of it.
    if epochs:
        steps = max(1, math.ceil(min(epochs / q - 1e-9, MOST_STEPS + 1)))
        require_count("The number of steps that --epochs comes to", steps, MOST_STEPS)
    quantile, clip = asked.clip_quantile, asked.l2_norm_clip
    if clip is None and (noise or quantile):
        clip = usual_clip_norm(family, units, noise, columns)
    share = _CLIP_COUNT_SHARE if quantile else 0.0
    return Plan(q, steps, clip, 0.0, batch, 0.0, asked.sampling, quantile, share)


def calibrate_noise(
    events_for: Callable[[float], Sequence[Event]], epsilon: float, delta: float, accountant: str
) -> float:
    """Returns the least σ at which the reported ε of `events_for(σ)` is in target."""
    require_positive("epsilon", epsilon)
    noise = _least_noise(lambda s: epsilon_of(events_for(s), delta, accountant) <= epsilon)
    if noise is None:
        raise InputError(
            f"No amount of noise reaches epsilon = {epsilon:g} under the {accountant} accountant. "
            "Raise --epsilon, or try --accountant=pld."
        )
    return noise


def _least_noise(suffices: Callable[[float], bool]) -> float | None:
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


def plan_search(settings: PrivacySettings, space: SearchSpace, **data: Any) -> Budget:
    """Scales all candidates' noise together until the whole search costs the target ε.

    `data` holds the other arguments of `split_budget`.
    """
    target = settings.target_epsilon
    if target is None or target == math.inf or settings.accountant == "pld":
        raise InputError(
            "A private search needs a finite --epsilon and the rdp or moments accountant. To "
            "search without privacy, give the data as --public_data."
        )
    whole = split_budget(settings, **data)
    # A search costs about twice one trial, so start from plans for half the budget.
    half = dataclasses.replace(settings, epsilon=target / 2)
    data["train_fraction"] *= 1 - VALIDATION_SHARE
    plans = candidate_plans(half, space, **data | {"discovery_noise": None})
    score = _release(target / 2, whole.delta, settings).noise_multiplier

    def scaled(factor: float) -> Budget:
        noisier = tuple(
            dataclasses.replace(plan, noise_multiplier=plan.noise_multiplier * factor)
            for plan in plans
        )
        scoring = Gaussian(score * factor * _SCORE_NOISE_FACTOR, replace_one=settings.replace_one)
        search = BestOf((*dict.fromkeys(plan.event for plan in noisier), scoring), space.trials)
        return dataclasses.replace(whole, plan=noisier[-1], search=search, candidates=noisier)

    def events(factor: float) -> list[Event]:
        return [event for event in (scaled(factor).search, whole.discovery) if event]

    return scaled(calibrate_noise(events, target, whole.delta, whole.accountant))


def plan_pate(
    settings: PrivacySettings,
    mechanism: str,
    teachers: int,
    max_answers: int | None,
    *,
    num_units: int,
    num_public: int | None,
    discovery_noise: float | None,
) -> Budget:
    """Plans a vote. `num_public` counts the rows to label, unless queries come one by one."""
    target, accountant = settings.target_epsilon, settings.accountant
    if target is None or settings.sampling != "poisson" or settings.clip_quantile:
        raise InputError(
            "PATE takes epsilon, and not DP-SGD's noise_multiplier, sampling or clip_quantile. "
            "Leave those out."
        )
    delta = settings.delta_for(num_units)
    whole = _release(target, delta, settings)
    discovery = _discovery(discovery_noise, whole, delta)
    others = [discovery] if discovery else []
    most = num_public or max(_MOST_QUERIES, math.ceil(_CHECKS_PER_ANSWER * (max_answers or 0)))

    def vote(answers: int, noise: float) -> Aggregation:
        if mechanism == "sparse_vector":
            queries, event_delta = min(most, _MOST_QUERIES), delta * _UNSTABLE_DELTA_SHARE
            return Aggregation(mechanism, teachers, queries, answers, noise, delta=event_delta)
        if mechanism != "confident":
            return Aggregation(mechanism, teachers, answers, answers, noise)
        checks = min(most, math.ceil(_CHECKS_PER_ANSWER * answers))
        check = (_CHECK_NOISE_RATIO * noise, _THRESHOLD_SHARE * teachers)
        return Aggregation(mechanism, teachers, checks, answers, noise, *check)

    def overspends(answers: int) -> bool:
        event = vote(answers, _NOISE_PER_TEACHER[mechanism] * teachers).event
        return epsilon_of([event, *others], delta, accountant) > target

    affordable = bisect.bisect_left(range(1, min(most, _MOST_QUERIES) + 1), True, key=overspends)
    answers, noise = min(max_answers or max(affordable, 1), most), 0.0
    if target < math.inf:
        # Calibrated as a multiple, since the search takes σ to be near 1.
        scale = 1.0 if mechanism == "sparse_vector" else math.sqrt(answers)
        noise = scale * calibrate_noise(
            lambda s: [vote(answers, scale * s).event, *others], target, delta, accountant
        )
    if mechanism == "sparse_vector":
        is_hopeless = vote(answers, noise).least_distance >= teachers / 2
    else:
        is_hopeless = max_answers is None and affordable < min(_FEWEST_USEFUL_ANSWERS, most)
    if is_hopeless:
        raise UnmetError(
            f"At epsilon = {target:g} the noise would drown the votes of {teachers} teachers. "
            "Nothing was spent. PATE needs hundreds of teachers, and so tens of thousands of "
            "records: raise --teachers or --epsilon, or use `tfdpsc run`."
        )
    plain = dataclasses.replace(settings, epsilon=math.inf, delta=None, l2_norm_clip=None)
    return dataclasses.replace(
        split_budget(plain, num_public or num_units),
        discovery=discovery,
        calibration=whole,
        delta=delta,
        target_epsilon=target if target < math.inf else None,
        aggregation=vote(answers, noise),
    )


def largest_next_epsilon(ledger: LedgerState) -> float:
    """Returns the largest --epsilon that `within_grant` is sure to fit, for a run on new splits."""
    limit, delta, accountant = ledger.limit, ledger.delta, ledger.accountant
    if limit == math.inf or not ledger.entries or delta is None:
        return limit

    def release(noise: float) -> list[Event]:
        return [Gaussian(noise, replace_one=ledger.spends[0].event.replace_one)]

    def fits(noise: float) -> bool:
        return total_epsilon(_with_run(ledger, release(noise)), delta, accountant) <= limit

    noise = _least_noise(fits) if ledger.epsilon < limit else None
    # A run's events are not one Gaussian, so leave a little room.
    return 0.97 * epsilon_of(release(noise), delta, accountant) if noise else 0.0


def within_grant(
    plan: Callable[[PrivacySettings], Budget], settings: PrivacySettings, ledger: LedgerState
) -> Budget:
    """Plans a run, and lowers its ε a little where that keeps `largest_next_epsilon`'s promise.

    Two runs of one ε can add different amounts to a total, as their Rényi curves differ. A run
    that asks for more than was promised is left as it is, for the ledger to refuse.
    """

    def fits(run: Budget) -> bool:
        spends = _with_run(ledger, run.training_events, [run.calibration])
        accountants = (run.accountant, ledger.accountant)
        return any(total_epsilon(spends, run.delta, one) <= ledger.limit for one in accountants)

    ledger.drop_orphans()
    budget, asked = plan(settings), settings.target_epsilon
    is_limited = ledger.entries and ledger.limit < math.inf and budget.private
    if not (is_limited and asked) or fits(budget) or asked > largest_next_epsilon(ledger):
        return budget
    for trims in range(1, _MOST_TRIMS):
        if fits(less := plan(dataclasses.replace(settings, epsilon=asked * _TRIM**trims))):
            _LOG.warning("This run takes ε = %.3g, not %g, to fit its ledger.", less.epsilon, asked)
            return less
    return budget


def _with_run(ledger: LedgerState, *splits: Sequence[Event]) -> list[Spend]:
    """Returns a ledger's spends and those of a run under a new key, given split by split."""
    spends = ledger.spends
    whole = Part("next", unit=spends[0].part.unit)
    for index, events in enumerate(splits):
        spends += [Spend("next", event, whole.shard(index, len(splits))) for event in events]
    return spends
