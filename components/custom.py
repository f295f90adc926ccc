"""A launch script's own components: cached like ours, and with only what they are wired to."""

import dataclasses
import inspect
import json
import os
import types
from collections.abc import Iterable, Iterator
from typing import Any

from tfdpsc.components import keys
from tfdpsc.components.artifacts import ChosenRule, ModelBlessing, bless
from tfdpsc.components.cache import Artifact, Properties
from tfdpsc.components.component import Channel, Component, StandardComponent
from tfdpsc.components.example_gen import Splits
from tfdpsc.components.run import Job, Run
from tfdpsc.components.trainer import Trainer
from tfdpsc.components.wiring import inputs_of, with_upstream
from tfdpsc.errors import InputError


def artifact_of(run: Run, channel: Channel[Any]) -> Any:
    """Returns what a script's channel stands for in this run, after running what it needs."""
    if isinstance(channel.producer, StandardComponent):
        return channel.producer.artifact(run, channel.key)
    return _plan(run, channel.producer).sibling(channel.key)


def needs_model(component: Component) -> bool:
    return any(isinstance(each, Trainer) for each in with_upstream([component]))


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
        for wired in inputs_of(component).values()
        for channel in wired
    )


def _plan(run: Run, component: Component) -> Artifact:
    name = type(component).__name__
    channels = [each for wired in inputs_of(component).values() for each in wired]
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
    wired = inputs_of(component)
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
