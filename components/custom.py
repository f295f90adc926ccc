"""A launch script's pipeline: its wiring, checked, and its own components.

The wiring must describe one model, all of which one budget pays for. The script's components are
cached like ours, and get only what they are wired to.
"""

import dataclasses
import inspect
import json
import os
import types
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from tfdpsc.components import keys
from tfdpsc.components.artifacts import ChosenRule, ModelBlessing, bless
from tfdpsc.components.budget_splitter import BudgetSplitter
from tfdpsc.components.cache import Artifact, Properties
from tfdpsc.components.calibrator import Calibrator
from tfdpsc.components.component import Channel, Component, StandardComponent, standard_kinds
from tfdpsc.components.evaluator import Evaluator
from tfdpsc.components.example_gen import ExampleGen, Splits
from tfdpsc.components.pusher import Pusher
from tfdpsc.components.run import Job, Run
from tfdpsc.components.scorer import Scorer
from tfdpsc.components.settings import Settings
from tfdpsc.components.trainer import Trainer
from tfdpsc.errors import InputError

# How a member uses its noisy gradients. All else is checked, planned and reported once for all.
MAY_DIFFER = ("optimizer", "learning_rate", "momentum", "schedule")
_S = TypeVar("_S", bound=StandardComponent)
_WHY_ONE: dict[type[StandardComponent], str] = {
    ExampleGen: "a budget is planned for, and charged on, one split of one data set",
    BudgetSplitter: "one budget must cover all that is shipped",
    Calibrator: "one rule is shipped, and it is chosen on that very model's scores",
    Evaluator: "one rule is measured",
    Pusher: "one model is pushed",
}


def _inputs_of(component: Component) -> dict[str, tuple[Channel[Any], ...]]:
    """Returns the attributes that hold a channel, or a list of them."""
    held = {k: v if isinstance(v, list | tuple) else [v] for k, v in vars(component).items()}
    return {k: tuple(v) for k, v in held.items() if v and all(isinstance(c, Channel) for c in v)}


def _with_upstream(components: Iterable[Component]) -> list[Component]:
    """Returns these components and all that they are wired to, each once and after its inputs."""
    visited: dict[int, Component] = {}  # A user's dataclass may compare by value, or not hash.

    def visit(component: Component) -> None:
        if id(component) not in visited:
            for channels in _inputs_of(component).values():
                for channel in channels:
                    visit(channel.producer)
            visited[id(component)] = component

    for component in components:
        visit(component)
    return list(visited.values())


class ComponentGraph:
    """All the components of a pipeline. Making one refuses any wiring that is not paid for.

    Our components take only each other's outputs, and there is one ExampleGen and one budget. So
    none can meet records, a plan, a model or a release from anywhere else.
    """

    def __init__(self, components: Iterable[Component]) -> None:
        components = list(components)
        for component in components:
            if not isinstance(component, Component):
                raise InputError(
                    f"Pipeline(components=...) takes components, but got a "
                    f"{type(component).__name__}. Give the component itself, not its outputs."
                )
        self.components = _with_upstream(components)
        self.custom = [each for each in self.components if type(each) not in standard_kinds()]
        for component in self.custom:
            _require_harmless(component)
        for kind, reason in _WHY_ONE.items():
            if (count := len(self.all(kind))) > 1:
                raise InputError(
                    f"The pipeline has {count} {kind.__name__}s, but {reason}. Wire everything to "
                    "one. For another model, run another Pipeline with the same `ledger`."
                )
        if not self.all(Trainer):
            raise InputError("The pipeline has no Trainer. Add one to its components.")
        if self.all(Scorer) and not self.all(Calibrator):
            raise InputError("The pipeline has a Scorer and no Calibrator. Add one.")
        self._require_each_member_once()
        self._require_every_blessing()

    def all(self, kind: type[_S]) -> list[_S]:
        return [each for each in self.components if isinstance(each, kind)]

    @property
    def stage(self) -> str:
        """Where the run stops."""
        if self.all(Pusher):
            return "export"
        return "evaluate" if self.all(Calibrator) else "train"

    @property
    def gates(self) -> list[Channel[ModelBlessing]]:
        """The blessings that the script's own components give."""
        return [blessing for component in self.custom for blessing in _blessings_of(component)]

    @property
    def trainers(self) -> list[Trainer]:
        return sorted(self.all(Trainer), key=lambda trainer: trainer.member)

    def settings(self, options: Mapping[str, Any]) -> Settings:
        """Merges the components' keywords with the pipeline's own."""
        settings = Settings.of({**_options(self, self.trainers), **options, **_method(self)})
        (splitter,) = self.all(BudgetSplitter)
        if (needed := settings.method.members(settings.loss)) != splitter.members:
            raise InputError(
                f"The method {settings.method.method} trains {needed} model(s) here, but the "
                f"BudgetSplitter has members={splitter.members}. Change either."
            )
        return settings

    def _require_each_member_once(self) -> None:
        (splitter,), trainers = self.all(BudgetSplitter), self.all(Trainer)
        numbers = [trainer.member for trainer in trainers]
        is_whole = all(type(number) is int for number in numbers)
        if not is_whole or sorted(numbers) != list(range(splitter.members)):
            raise InputError(
                f"The BudgetSplitter pays for members={splitter.members}, but the Trainers' "
                f"members are {numbers}. Wire one Trainer for each member from 0 to "
                f"{splitter.members - 1}, or change `members`."
            )
        for scorer in self.all(Scorer):
            if sorted(id(model.producer) for model in scorer.models) != sorted(map(id, trainers)):
                raise InputError(
                    f"The Scorer of the {scorer.split} split must take each Trainer's model once, "
                    "since all the members are shipped together. Wire all of them to it."
                )

    def _require_every_blessing(self) -> None:
        pushers, evaluators = self.all(Pusher), self.all(Evaluator)
        if pushers and not evaluators:
            raise InputError("The Pusher needs an Evaluator's blessing. Add one to `blessings`.")
        wired = {(id(b.producer), b.key) for pusher in pushers for b in pusher.blessings}
        ours = [blessing for each in evaluators if pushers for blessing in _blessings_of(each)]
        for blessing in (*ours, *self.gates):
            if (id(blessing.producer), blessing.key) not in wired:
                raise InputError(
                    f'{type(blessing.producer).__name__}.outputs["{blessing.key}"] could block '
                    "nothing. Add it to the Pusher's `blessings`."
                )


def _blessings_of(component: Component) -> Iterator[Channel[ModelBlessing]]:
    return (component.outputs[k] for k, kind in component.OUTPUTS.items() if kind is ModelBlessing)


def _require_harmless(component: Component) -> None:
    """A script's own component may look and may block. Nothing that it makes can be shipped."""
    name, outputs = type(component).__name__, getattr(component, "OUTPUTS", None)
    if isinstance(component, StandardComponent):
        raise InputError(
            f"{name} is a subclass of one of tfdpsc's components, which cannot be changed: the "
            "report vouches for what they do. Subclass Component instead."
        )
    if not (isinstance(outputs, dict) and outputs) or not all(
        isinstance(key, str) and key.isidentifier() and key != "executions" for key in outputs
    ):
        raise InputError(f'{name} needs named outputs, as in OUTPUTS = {{"files": Artifact}}.')
    for key, kind in outputs.items():
        if kind not in (Artifact, ModelBlessing):
            raise InputError(
                f"{name}'s output {key!r} must be an Artifact or a ModelBlessing. Only the "
                "components in tfdpsc.components can make records, budgets, models, scores or "
                "rules, since the report could not vouch for any others."
            )
    if hasattr(component, "spend"):
        raise InputError(
            f"{name} declares a spend, but `tfdpsc verify` can check only tfdpsc's own "
            "mechanisms. Remove `spend`, and keep what the component finds to the data's owner."
        )


def _options(wiring: ComponentGraph, trainers: Sequence[Trainer]) -> dict[str, Any]:
    """Gathers our components' settings. The first member's stand for the run."""
    shared = [
        {k: v for k, v in trainer.options.items() if k not in MAY_DIFFER}
        | {"model": trainer.options.get("model", trainer.keras_model), "method": trainer.method}
        for trainer in trainers
    ]
    _require_alike("Trainers", shared, f" Members may differ only in {', '.join(MAY_DIFFER)}.")
    _require_alike("Scorers", [scorer.options for scorer in wiring.all(Scorer)])
    others = (step for step in wiring.all(StandardComponent) if not isinstance(step, Trainer))
    return {k: v for step in (*others, trainers[0]) for k, v in step.options.items()}


def _require_alike(what: str, each: Sequence[Mapping[str, Any]], note: str = "") -> None:
    names = {name for options in each for name in options}
    for name in sorted(names):
        if any(options.get(name) != each[0].get(name) for options in each):
            raise InputError(f"The {what} differ in `{name}`. Give all the very same one.{note}")


def _method(wiring: ComponentGraph) -> dict[str, Any]:
    """Returns the flags that name the method and the ensemble, which three components share."""
    (splitter,), trained = wiring.all(BudgetSplitter), wiring.all(Trainer)[0].method
    calibrator = next(iter(wiring.all(Calibrator)), None)
    chosen = calibrator and calibrator.method
    if trained and chosen not in (None, "auto"):
        raise InputError(
            f"A model that is trained with {trained} has scores of its own. Leave the Calibrator's "
            "`method` out, and pick among them with its `score_by`."
        )
    is_ensemble = splitter.members > 1 and not trained
    return {
        "method": trained or chosen or "auto",
        "score_by": calibrator and calibrator.score_by,
        "ensemble_size": splitter.members if is_ensemble else None,
        "ensemble_mode": splitter.mode,
    }


def artifact_of(run: Run, channel: Channel[Any]) -> Any:
    """Returns what a script's channel stands for in this run, after running what it needs."""
    if isinstance(channel.producer, StandardComponent):
        return channel.producer.artifact(run, channel.key)
    return _plan(run, channel.producer).sibling(channel.key)


def needs_model(component: Component) -> bool:
    return any(isinstance(each, Trainer) for each in _with_upstream([component]))


def objections(gates: Iterable[ModelBlessing], decision: ChosenRule | None) -> Iterator[str]:
    """Yields why these blessings forbid a push. None has blessed a rule that it never saw."""
    for gate in gates:
        name = gate["component"]
        if gate["decision"] in (None, decision and decision.token):
            yield from (f"{name} blocks the push: {problem}" for problem in gate["problems"])
        else:
            yield (
                f"The launch script's {name} has not seen this decision rule. Give the target to "
                "the script's Calibrator, and run the script again."
            )


def _reads_private(run: Run, component: Component) -> bool:
    """Whether exact records, scores or figures reach it, be that through others of its kind."""
    return any(
        channel.producer.is_private(run, channel.key)
        if isinstance(channel.producer, StandardComponent)
        else _reads_private(run, channel.producer)
        for wired in _inputs_of(component).values()
        for channel in wired
    )


def _plan(run: Run, component: Component) -> Artifact:
    name = type(component).__name__
    channels = [each for wired in _inputs_of(component).values() for each in wired]
    inputs = {(id(c.producer), c.key): artifact_of(run, c) for c in channels}
    upstream: list[Artifact] = []
    for channel in channels:
        one = inputs[id(channel.producer), channel.key]
        upstream += one.holders.values() if isinstance(one, Splits) else [one]
    rule = run.decision if needs_model(component) else None
    facts: dict[str, Any] = {
        "component": name,
        "decision": rule and rule.token,
        "reads_private": _reads_private(run, component),
    }

    def get(source: Any, /) -> Any:
        if not (isinstance(source, Channel) and (id(source.producer), source.key) in inputs):
            raise InputError(f"{name} may get only its own inputs, as in job.get(self.scores).")
        return inputs[id(source.producer), source.key]

    def make(job: Job) -> Properties:
        if rule and rule.decision is None:
            outputs = {k: {"problems": ["It had no rule to look at."]} for k in component.OUTPUTS}
        else:
            outputs = _as_json(name, component.run(dataclasses.replace(job, get=get)) or {})
        for key, kind in component.OUTPUTS.items():
            if kind is ModelBlessing:
                blessing = bless(job.folders[key], _problems(name, key, outputs))
                outputs[key] = {**outputs[key], **blessing, **facts}
        return outputs

    # The prefix keeps its folder apart from those of our steps, whatever the script has named it.
    kinds = {key: kind.KIND for key, kind in component.OUTPUTS.items()}
    activity = getattr(component, "ACTIVITY", f"Running {name}")
    return run.cached(
        keys.Step(f"Own{name}", activity, kinds, "upstream"),
        make,
        upstream=(*upstream, *filter(None, [rule])),
        subject=json.dumps([fingerprint(component), facts]),
    )


def _problems(name: str, key: str, outputs: Properties) -> list[str]:
    """A component that forgets to answer has not blessed."""
    problems = outputs.get(key, {}).get("problems")
    if not (isinstance(problems, list) and all(isinstance(each, str) for each in problems)):
        raise InputError(
            f'{name}.run must return {{"{key}": {{"problems": [...]}}}}, with a sentence for each '
            "reason to block the push, and an empty list to bless it."
        )
    return problems


def _as_json(name: str, properties: Any) -> Properties:
    try:
        outputs = json.loads(json.dumps(properties, allow_nan=False, default=_plain))
    except (TypeError, ValueError) as error:
        raise InputError(f"{name}.run returned what cannot be stored as JSON: {error}.") from error
    if not (isinstance(outputs, dict) and all(isinstance(v, dict) for v in outputs.values())):
        raise InputError(f"{name}.run must return a dict of properties for each output's key.")
    return outputs


def fingerprint(component: Component) -> str:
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
