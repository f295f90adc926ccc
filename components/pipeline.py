"""Pipeline: a launch script's wiring, checked, and its own components.

The wiring must describe one model, all of which one budget pays for. Our components take only each
other's outputs, and there is one ExampleGen and one budget. So none can meet records, a plan, a
model or a release from anywhere else. The script's components are cached like ours, and get only
what they are wired to.
"""

import collections
import dataclasses
import functools
import inspect
import json
import logging
import os
import types
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from tfdpsc import runtime
from tfdpsc.components import gate, keys
from tfdpsc.components.artifacts import Examples, ModelBlessing, bless
from tfdpsc.components.budget_splitter import BudgetSplitter
from tfdpsc.components.cache import Artifact
from tfdpsc.components.calibrator import Calibrator
from tfdpsc.components.component import Channel, Component, StandardComponent, standard_kinds
from tfdpsc.components.evaluator import Evaluator
from tfdpsc.components.example_gen import ExampleGen
from tfdpsc.components.for_python import SAME_NAMES, for_python
from tfdpsc.components.inputs import ModelSource
from tfdpsc.components.progress import Progress
from tfdpsc.components.publishing import Pusher, Summary
from tfdpsc.components.run import Job, Properties, Run
from tfdpsc.components.scorer import Scorer
from tfdpsc.components.settings import Settings, fill
from tfdpsc.components.trainer import Trainer
from tfdpsc.components.workers import Chief
from tfdpsc.components.workflow import Training
from tfdpsc.data.records import Records, load_records
from tfdpsc.errors import InputError, UnmetError, require_choice
from tfdpsc.training.settings import TrainingSettings

_LOG = logging.getLogger(__name__)
# How a member uses its noisy gradients. All else is checked, planned and reported once for all.
_MAY_DIFFER = ("optimizer", "learning_rate", "momentum", "schedule")
_S = TypeVar("_S", bound=StandardComponent)


class Pipeline(Training):
    """Wired components in one output folder, with the commands' checks, cache and ledger.

        Pipeline(components=[pusher], output_dir="out").run()

    A pipeline makes one model, which may be an ensemble. Only `run` is a public interface.

    Args:
        components: In any order. Whatever they are wired to is included.
        output_dir: The folder for the model, its reports and its ledger.
        ledger: A ledger file that several output folders share.
        total_epsilon: The most that all the runs of the folder, or of the ledger, may spend
            together. Until it is given, that is the first run's epsilon.
        device: `auto`, `cpu` or `gpu`.
        distribute: `mirrored`, to train on all local GPUs.

    Raises:
        InputError: The wiring could ship what its budget does not pay for, or a setting is wrong.
    """

    @functools.partial(for_python, names=SAME_NAMES)
    def __init__(
        self,
        *,
        components: Sequence[Component],
        output_dir: str | os.PathLike[str],
        ledger: str | os.PathLike[str] | None = None,
        total_epsilon: float | None = None,
        device: str = "auto",
        distribute: str | None = None,
    ) -> None:
        if distribute == "multi_worker":
            raise InputError("Several workers need the command line. Use `tfdpsc train` on each.")
        self._components = _with_upstream(components)
        self._own = [each for each in self._components if type(each) not in standard_kinds()]
        for component in self._own:
            _require_harmless(component)
            _fingerprint(component)  # What cannot be cached is refused before any training.
        self._gates = _blessings_of(self._own)
        self._require_one_model()
        self._require_every_blessing()

        trainers = sorted(self._all(Trainer), key=lambda trainer: trainer.member)
        allowance = {"ledger": ledger and os.fspath(ledger), "total_epsilon": total_epsilon}
        options = {**allowance, "device": device, "distribute": distribute}
        (reader,), settings = self._all(ExampleGen), self._settings(trainers, options)
        source = ModelSource(settings.model, trainers[0].keras_model)
        stage = "export" if self._all(Pusher) else "evaluate" if self._all(Calibrator) else "train"
        super().__init__(Path(output_dir).expanduser(), reader.data, source, settings, stage)
        self.trainers = trainers
        for trainer in trainers:
            recipe = fill(TrainingSettings, trainer.options)
            trainer.overrides = {name: getattr(recipe, name) for name in _MAY_DIFFER}
        self.extra_checks.append(self._early_gates)

    @functools.partial(for_python, names=SAME_NAMES)
    def run(self) -> dict[str, Any]:
        """Does what is not cached, and returns what the folder's summary.json holds.

        Raises:
            InputError: The data or the model was refused.
            UnmetError: The ledger's limit, the target or a blessing was not met. Nothing is
                pushed, and whatever was paid for is kept.
        """
        runtime.require_tensorflow_backend()
        with Progress() as progress:
            summary = self.perform(progress, Chief(self.settings.distribution.group()))
        if self.stage == "train":
            return summary
        for warning in summary["warnings"]:
            _LOG.warning("%s", warning)
        if unmet := " ".join(summary["unmet"]):
            raise UnmetError(f"{unmet} Nothing was pushed. The model is kept.")
        return summary

    def _all(self, kind: type[_S]) -> list[_S]:
        return [each for each in self._components if isinstance(each, kind)]

    def _require_one_model(self) -> None:
        counts = collections.Counter(map(type, self._components))
        for kind in (ExampleGen, BudgetSplitter, Calibrator, Evaluator, Pusher):
            if (count := counts[kind]) > 1:
                raise InputError(
                    f"The pipeline has {count} {kind.__name__}s, but it makes one model and one "
                    "rule, from one split of the data and on one budget. Wire everything to one. "
                    "For another model, run another Pipeline with the same `ledger`."
                )
        needs = {Trainer: True, Calibrator: Scorer in counts, Evaluator: Pusher in counts}
        if missing := [kind.__name__ for kind in needs if needs[kind] and kind not in counts]:
            raise InputError(f"The pipeline has no {missing[0]}. Add one.")
        (splitter,), trainers = self._all(BudgetSplitter), self._all(Trainer)
        numbers = [trainer.member for trainer in trainers]
        if {*map(type, numbers)} != {int} or sorted(numbers) != list(range(splitter.members)):
            raise InputError(
                f"The BudgetSplitter pays for members={splitter.members}, but the Trainers' "
                f"members are {numbers}. Wire one Trainer for each member from 0 to "
                f"{splitter.members - 1}, or change `members`."
            )
        for scorer in self._all(Scorer):
            if sorted(id(model.producer) for model in scorer.models) != sorted(map(id, trainers)):
                raise InputError(
                    f"The Scorer of the {scorer.split} split must take each Trainer's model once, "
                    "since all the members are shipped together. Wire all of them to it."
                )

    def _require_every_blessing(self) -> None:
        pushers = self._all(Pusher)
        wired = {(id(b.producer), b.key) for pusher in pushers for b in pusher.blessings}
        for blessing in (*_blessings_of(self._all(Evaluator) if pushers else []), *self._gates):
            if (id(blessing.producer), blessing.key) not in wired:
                raise InputError(
                    f'{type(blessing.producer).__name__}.outputs["{blessing.key}"] could block '
                    "nothing. Add it to the Pusher's `blessings`."
                )

    def _settings(self, trainers: Sequence[Trainer], options: dict[str, Any]) -> Settings:
        """Adds the components' keywords to these. The first member's stand for the run."""
        first, (splitter,) = trainers[0], self._all(BudgetSplitter)
        each = [{"model": t.keras_model, "method": t.method, **t.options} for t in trainers]
        _require_alike("Trainers", each, _MAY_DIFFER)
        _require_alike("Scorers", [scorer.options for scorer in self._all(Scorer)])
        for component in self._all(StandardComponent):
            if component not in trainers[1:]:
                options |= component.options

        calibrator = next(iter(self._all(Calibrator)), None)
        chosen, members = calibrator and calibrator.method, splitter.members
        if first.method and chosen not in (None, "auto"):
            raise InputError(
                f"A model that is trained with {first.method} has scores of its own. Leave the "
                "Calibrator's `method` out, and pick among them with its `score_by`."
            )
        options["method"] = first.method or chosen or "auto"
        options["score_by"] = calibrator and calibrator.score_by
        options["ensemble_size"] = members if members > 1 and not first.method else None
        settings = Settings.of(options | {"ensemble_mode": splitter.mode})
        if (needed := settings.method.members(settings.loss)) != members:
            raise InputError(
                f"The method {settings.method.method} trains {needed} model(s) here, but the "
                f"BudgetSplitter has members={members}. Change either."
            )
        return settings

    def _early_gates(self, run: Run) -> None:
        """Lets the checks that need no model stop the run before it spends."""
        early = [_output(run, each) for each in self._gates if not _needs_model(each.producer)]
        if (problems := " ".join(gate.objections(early, None))) and not run.has_spent_all:
            raise UnmetError(f"{problems} This run spent nothing.")

    def _judge(self, run: Run) -> list[str]:
        stops = super()._judge(run)
        run.gates = tuple(_output(run, each) for each in self._gates)
        return [*stops, *gate.objections(run.gates, run.decision)]

    def _execute(self, run: Run) -> Summary:
        summary = super()._execute(run)
        # Those that lead to no blessing run last, where nothing can sway what ships.
        for component in self._own:
            _plan(run, component).execution.finish()
        return summary


def _inputs_of(component: Component) -> dict[str, tuple[Channel[Any], ...]]:
    """Returns the attributes that hold a channel, or a list of them."""
    held = {k: v if isinstance(v, list | tuple) else [v] for k, v in vars(component).items()}
    return {k: tuple(v) for k, v in held.items() if v and all(isinstance(c, Channel) for c in v)}


def _channels_into(component: Component) -> list[Channel[Any]]:
    return [channel for wired in _inputs_of(component).values() for channel in wired]


def _with_upstream(components: Iterable[Component]) -> list[Component]:
    """Returns these components and all that they are wired to, each once and after its inputs."""
    found: dict[int, Component] = {}  # A user's dataclass may compare by value, or not hash.
    for component in components:
        if not isinstance(component, Component):
            raise InputError(
                f"Pipeline(components=...) takes components, but got a "
                f"{type(component).__name__}. Give the component itself, not its outputs."
            )
        upstream = _with_upstream(channel.producer for channel in _channels_into(component))
        found |= {id(each): each for each in (*upstream, component)}
    return list(found.values())


def _needs_model(component: Component) -> bool:
    return any(isinstance(each, Trainer) for each in _with_upstream([component]))


def _blessings_of(components: Iterable[Component]) -> list[Channel[ModelBlessing]]:
    channels = (channel for component in components for channel in component.outputs.values())
    return [each for each in channels if each.producer.OUTPUTS[each.key] is ModelBlessing]


def _require_alike(what: str, each: Sequence[Mapping[str, Any]], free: Sequence[str] = ()) -> None:
    for name in sorted({name for options in each for name in options} - {*free}):
        if any(options.get(name) != each[0].get(name) for options in each):
            note = f" They may differ only in {', '.join(free)}." if free else ""
            raise InputError(f"The {what} differ in `{name}`. Give all the very same one.{note}")


def _require_harmless(component: Component) -> None:
    """A script's own component may look and may block. Nothing that it makes can be shipped."""
    outputs = getattr(component, "OUTPUTS", None)
    items = outputs.items() if isinstance(outputs, dict) else ()
    are_named = all(str(key).isidentifier() and key != "executions" for key, _ in items)
    are_plain = items and are_named and all(kind in (Artifact, ModelBlessing) for _, kind in items)
    if not are_plain or isinstance(component, StandardComponent) or hasattr(component, "spend"):
        raise InputError(
            f"{type(component).__name__} may only look and block, as the report cannot vouch for "
            "it. So it must subclass Component and none of tfdpsc's own, have no `spend`, and name "
            'outputs that are Artifacts or ModelBlessings, as in OUTPUTS = {"files": Artifact}.'
        )


@dataclasses.dataclass(frozen=True)
class Splits:
    """The private records, as a script's component gets them. A split may have its own file."""

    holders: Mapping[str, Examples]

    def split(self, name: str) -> Records:
        """Returns `train`, `calibration` or `test`. A change to this copy reaches no training."""
        require_choice("split", name, tuple(self.holders))
        return load_records(self.holders[name].path / f"Split-{name}")


def _output(run: Run, channel: Channel[Any]) -> Any:
    """Returns what a channel stands for in a planned run."""
    match producer := channel.producer:
        case ExampleGen():
            return Splits({name: run.holder(name) for name in ("train", "calibration", "test")})
        case Trainer():
            return run.models[producer.member]
        case Scorer():
            return Scorer.plan(run, producer.split)
        case Evaluator() if run.evaluation:
            return run.evaluation.sibling(channel.key)
        case StandardComponent():
            return getattr(run, channel.key)
    return _plan(run, producer).sibling(channel.key)


def _is_private(run: Run, channel: Channel[Any]) -> bool:
    """Whether it holds exact records, scores or figures, or what a script has made of them."""
    match producer := channel.producer:
        case Scorer():
            return not (producer.split == "test" and run.test_is_public)
        case Evaluator():
            return channel.key == "evaluation" and not run.test_is_public
        case StandardComponent():
            return isinstance(producer, ExampleGen)
    return any(_is_private(run, each) for each in _channels_into(producer))


def _plan(run: Run, component: Component) -> Artifact:
    """Plans one of the script's own components, and runs those of its kind that come before."""
    name, channels = type(component).__name__, _channels_into(component)
    kinds = {key: kind.KIND for key, kind in component.OUTPUTS.items()}
    inputs = {(id(each.producer), each.key): _output(run, each) for each in channels}
    rule = run.decision if _needs_model(component) else None
    upstream: list[Artifact] = []
    for one in (*inputs.values(), *filter(None, [rule])):
        upstream += one.holders.values() if isinstance(one, Splits) else [one]
    is_private = any(_is_private(run, each) for each in channels)
    facts = {"component": name, "decision": rule and rule.token, "reads_private": is_private}

    def get(source: Any, /) -> Any:
        if not (isinstance(source, Channel) and (id(source.producer), source.key) in inputs):
            raise InputError(f"{name} may get only its own inputs, as in job.get(self.scores).")
        return inputs[id(source.producer), source.key]

    def make(job: Job) -> Properties:
        outputs: Properties = {key: {"problems": ["It had no rule to look at."]} for key in kinds}
        if not rule or rule.decision:
            outputs = _checked(component, component.run(dataclasses.replace(job, get=get)) or {})
        for key in (blessing.key for blessing in _blessings_of([component])):
            outputs[key] |= bless(job.folders[key], outputs[key]["problems"]) | facts
        return outputs

    # The prefix keeps its folder apart from those of our steps, whatever the script has named it.
    step = keys.Step(f"Own{name}", f"Running {name}", kinds, "upstream")
    subject = json.dumps([_fingerprint(component), facts])
    return run.cached(step, make, upstream=tuple(upstream), subject=subject)


def _checked(component: Component, returned: Any) -> Properties:
    """Returns what a component gave as JSON. One that forgets to answer has not blessed."""
    try:
        outputs = json.loads(json.dumps(returned, allow_nan=False, default=_plain))
        if not all(isinstance(properties, dict) for properties in outputs.values()):
            raise TypeError("some properties are no dict")
        for blessing in _blessings_of([component]):
            problems = outputs.get(blessing.key, {}).get("problems")
            if not (isinstance(problems, list) and all(isinstance(one, str) for one in problems)):
                raise TypeError(f"{blessing.key!r} has no list of sentences as its `problems`")
    except (AttributeError, TypeError, ValueError) as error:
        raise InputError(
            f"{type(component).__name__}.run must return a dict of JSON properties for each "
            'output, and for a blessing {"problems": [...]}, with a sentence for each reason to '
            f"block the push, or an empty list to bless it. But {error}."
        ) from error
    return outputs


def _fingerprint(component: Component) -> str:
    """Describes the settings and the code, so that an edited check does not keep an old verdict."""
    wired = _inputs_of(component)
    fields = vars(component) | {k: [c.key for c in channels] for k, channels in wired.items()}
    classes = [kind for kind in type(component).__mro__ if kind not in Component.__mro__]
    members = {k: v for kind in reversed(classes) for k, v in vars(kind).items()}
    code = {k: _code(v.__code__) for k, v in members.items() if inspect.isfunction(v)}
    constants = {k: v for k, v in members.items() if isinstance(v, int | float | str)}
    kinds = {key: kind.KIND for key, kind in component.OUTPUTS.items()}
    settings = {k: v for k, v in {**constants, **fields}.items() if k in wired or k[0] != "_"}
    try:
        return json.dumps([settings, kinds, code], sort_keys=True, default=_plain)
    except TypeError as error:
        raise InputError(
            f"{type(component).__name__}'s attributes are its cache key, but {error}. Give each "
            'as outputs["..."] of a component, as a list of those, or as a plain value or a path.'
        ) from error


def _code(code: types.CodeType) -> str:
    constants = [_code(c) if isinstance(c, types.CodeType) else c for c in code.co_consts]
    return repr((code.co_code, code.co_names, constants))


def _plain(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"a {type(value).__name__} has no JSON form")
