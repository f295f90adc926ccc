"""Checks an export before it is pushed. It reads no record, so its verdict says nothing of them."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError

from tfdpsc.data.schema import Schema
from tfdpsc.errors import reraise_shortage
from tfdpsc.models.tf_internals import nodes_of
from tfdpsc.selection.rules import Rule
from tfdpsc.selection.scores import Method
from tfdpsc.selection.selector import Selector
from tfdpsc.serving import signatures, synthetic
from tfdpsc.serving.sessions import IsolatedSession, RuntimeRefusal, read_meta_graph
from tfdpsc.serving.signatures import MUST_COMPILE, Batch, joined, taken

_PROBES = 24
_TOLERANCE = 2e-3
_NOT_ENCODED = np.array([b"neither a picture nor an Example", b"\x89PNG\r\n\x1a\n"], object)
_CURE = "Check the model's own layers, if it has any; otherwise this is a bug in tfdpsc."


def find_problems(
    folder: Path,
    selector: Selector,
    method: Method,
    rule: Rule,
    library: Path | None = None,
) -> list[str]:
    """Returns every reason not to serve an export; none, if it can be blessed.

    Args:
        folder: The export.
        selector: With `method` and `rule`, the offline model that it must agree with.
        library: The build of TensorFlow's C library to load it with. By default the installed one.

    Raises:
        UnmetError: The checking process died, which is no verdict on the export.
    """
    try:
        meta_graph = read_meta_graph(folder)
    except (OSError, DecodeError, IndexError) as error:
        reraise_shortage(error)
        return [f"The export has no readable saved_model.pb. Delete {folder.parent} to redo it."]
    problems = graph_problems(meta_graph)
    problems += signature_problems(meta_graph, selector.schema, rule.set_threshold is not None)
    if problems:
        return problems
    with IsolatedSession(folder, meta_graph.signature_def, library) as session:
        checks = _RuntimeChecks(session, selector, method, rule)
        try:
            for problem in checks.problems(folder):
                problems.append(problem)
        except RuntimeRefusal as error:
            cause = " ".join(str(error).split())[:400].rstrip(".")
            problems.append(f"The C++ runtime fails {checks.stage}: {cause}.")
    return [*dict.fromkeys(problems), _CURE] if problems else []


class _RuntimeChecks:
    """The checks that run the export."""

    def __init__(
        self, session: IsolatedSession, selector: Selector, method: Method, rule: Rule
    ) -> None:
        self._session, self._selector, self._method = session, selector, method
        self._schema, self._rule = selector.schema, rule
        self._threshold = np.float32(rule.threshold)
        self._seen: list[Batch] = []
        self.stage = "to load the export"

    def problems(self, folder: Path) -> Iterator[str]:
        rows = synthetic.affordable_rows(self._schema, _PROBES, least=4)
        probes = signatures.by_name(synthetic.varied_inputs(self._schema, rows))
        self._session.wait_until_loaded()
        self.stage = "on ordinary inputs"
        answers = self._serve(probes)
        yield from self._at_threshold()
        near = crossing(self._serve, probes, answers)
        compared = [(probes, answers), *([(near, self._serve(near))] if near else [])]
        yield from self._against_offline(*map(joined, zip(*compared, strict=True)))
        self.stage = "a whole batch for one extreme or unknown value"
        yield from self._beside_hostile_rows(probes, answers)
        self.stage = "on encoded inputs"
        yield from self._encoded()
        yield from self._retyped(taken(probes, slice(4)))
        self.stage = "on a warm-up request"
        yield from self._warm_up(folder)
        yield from self._inconsistencies(joined(self._seen))

    def _serve(self, inputs: Batch, signature: str = signatures.DEFAULT) -> Batch:
        answers, rows = self._session.run(signature, inputs), len(next(iter(inputs.values())))
        for name, values in answers.items():
            shape = (rows, len(self._schema.classes)) if name in signatures.BY_CLASS else (rows,)
            if values.shape != shape:
                raise RuntimeRefusal(f"{name} has shape {values.shape}, not {shape}")
        self._seen.append(answers)
        return answers

    def _at_threshold(self) -> Iterator[str]:
        above = np.nextafter(self._threshold, np.float32(np.inf))
        if abs(above) < (tiny := np.finfo(np.float32).tiny):
            above = tiny  # The runtime reads denormal numbers as zero.
        scores = {signatures.SCORE: np.array([self._threshold, above, np.nan], np.float32)}
        if self._session.run(signatures.SCORE, scores)["accepted"].tolist() != [True, False, False]:
            yield (
                f"The export does not accept a score of exactly {self._threshold} and reject the "
                "next float32."
            )

    def _against_offline(self, inputs: Batch, served: Batch) -> Iterator[str]:
        raw = inputs if self._schema.columns or self._schema.arrays else inputs["inputs"]
        # On the device that calibrated, whose scores the threshold was chosen for.
        scored = self._selector.score([raw], {"": self._method})[""]
        offline = self._rule.apply(scored.logits, scored.score)
        differs = ~self._close(served["score"], offline["score"])
        is_clear = ~self._close(offline["score"], self._threshold)
        differs |= is_clear & (served["accepted"] != (offline["accepted"]))
        if signatures.CANDIDATES in offline:
            is_other = served[signatures.CANDIDATES] != offline[signatures.CANDIDATES]
            differs |= is_clear & is_other.any(axis=1)
        # Where a checkpoint is undecided, rounding alone moves SCTD's score by a whole step.
        if differs.sum() > len(differs) // 16:
            yield (
                f"The export's scores or decisions differ from the offline ones on "
                f"{differs.sum()} of {len(differs)} synthetic inputs."
            )
        chances, rows = served["probabilities"], np.arange(len(differs))
        of_offline_class = chances[rows, offline["probabilities"].argmax(axis=1)]
        is_answered = served["accepted"] & offline["accepted"]
        # Rounding may tip an input that lies on the border between two answers.
        others = np.sum(is_answered & (served["prediction"] != offline["prediction"]))
        if others > len(rows) // 16 or np.any(of_offline_class < chances.max(axis=1) - _TOLERANCE):
            yield "The export predicts other classes than the offline model."
        elif not np.allclose(chances, offline["probabilities"], atol=5 * _TOLERANCE):
            yield "The export's probabilities differ from the offline ones."

    def _beside_hostile_rows(self, probes: Batch, answers: Batch) -> Iterator[str]:
        hostile = signatures.by_name(synthetic.hostile_inputs(self._schema))
        mixed = self._serve(joined([hostile, taken(probes, slice(4))]))
        has_floats = any(values.dtype.kind == "f" for values in hostile.values())
        if self._schema.kind != "table" and has_floats and mixed["accepted"][:3].any():
            yield "The export accepts a row with NaN or an infinity in it."
        alone = self._serve(taken(probes, [0]))
        if not self._same(
            joined([taken(mixed, slice(-4, None)), alone]), taken(answers, [0, 1, 2, 3, 0])
        ):
            yield "A row's answer depends on the other rows of its batch."

    def _encoded(self) -> Iterator[str]:
        if signature := signatures.encoded_signature(self._schema):
            inputs = self._schema.synthetic_inputs(4)
            contents = np.concatenate([synthetic.encoded(self._schema, inputs), _NOT_ENCODED])
            answers = self._serve({signature: contents}, signature)
            if not self._same(taken(answers, slice(4)), self._serve(signatures.by_name(inputs))):
                yield f"The signature {signature} answers differently from the default one."
            if answers["accepted"][4:].any():
                yield f"The signature {signature} accepts bytes that it cannot decode."

    def _retyped(self, probes: Batch) -> Iterator[str]:
        for signature in signatures.retyped_columns(self._schema):
            changed, default = synthetic.retyped(self._schema, signature, probes)
            if not self._same(self._serve(changed, signature), self._serve(default)):
                yield f"The signature {signature} answers differently from the default one."

    def _warm_up(self, folder: Path) -> Iterator[str]:
        """The server refuses a version whose warm-up fails."""
        try:
            requests = list(synthetic.read_requests(folder))
        except (tf.errors.OpError, DecodeError):
            requests = []
        known = {
            name: set(definition.inputs) for name, definition in self._session.signatures.items()
        }
        if not requests or any(known.get(name) != set(inputs) for name, inputs in requests):
            yield "The warm-up requests are missing or damaged."
            return
        for signature, inputs in requests:
            self._session.run(signature, inputs)

    def _inconsistencies(self, answers: Batch) -> Iterator[str]:
        """Holds every answer so far, those from the bisection too, to the exact rules."""
        score, chances, accepted = answers["score"], answers["probabilities"], answers["accepted"]
        if not (np.isfinite(score).all() and np.allclose(chances.sum(axis=1), 1, atol=1e-3)):
            yield "The export gives scores that are not finite, or probabilities that miss 1."
        if np.any(accepted != (score <= self._threshold)):
            yield f"The export does not accept exactly the scores up to {self._threshold}."
        prediction = answers["prediction"]
        names = np.array([*(name.encode() for name in self._schema.classes), b""], object)
        follows = np.where(accepted, prediction >= 0, prediction == -1)
        follows &= answers["label"] == names[prediction]
        if self._rule.answers_likeliest:
            follows &= ~accepted | (
                chances[np.arange(len(score)), prediction] == chances.max(axis=1)
            )
        if not follows.all():
            yield "The export's predictions or labels do not follow from its other outputs."

    def _same(self, one: Mapping[str, np.ndarray], other: Mapping[str, np.ndarray]) -> bool:
        """Lets one score of several differ, for the same reason as against the offline model."""
        chances = np.allclose(one["probabilities"], other["probabilities"], atol=_TOLERANCE)
        return chances and np.sum(~self._close(one["score"], other["score"])) <= 1

    def _close(self, one: np.ndarray, other: np.ndarray | np.float32) -> np.ndarray:
        # Confident scores are tiny and their order matters, so the comparison is relative.
        return np.isclose(one, other, rtol=5 * _TOLERANCE, atol=1e-3 * abs(float(self._threshold)))


_CALLBACKS = frozenset(("PyFunc", "PyFuncStateless", "EagerPyFunc"))


def graph_problems(meta_graph: Any) -> list[str]:
    """Lists the operations that the stock server lacks."""
    graph, problems = meta_graph.graph_def, []
    nodes = nodes_of(graph)
    operations = {node.op for node in nodes}
    if lacking := sorted(operations & _CALLBACKS):
        problems.append(
            f"The model calls back into Python ({', '.join(lacking)}), which a server cannot do. "
            "Replace tf.py_function and tf.numpy_function with TensorFlow operations."
        )
    if lacking := sorted(name for name in operations if name.lstrip("_").startswith("Xla")):
        problems.append(
            f"The model uses XLA operations ({', '.join(lacking)}), and the stock server has no "
            "XLA. Build it from plain TensorFlow operations, and not through jax2tf."
        )
    if lacking := sorted(name for name in operations if name.startswith("Cudnn")):
        problems.append(
            f"The model uses cuDNN operations ({', '.join(lacking)}), which a server without a GPU "
            "cannot run. Give its recurrent layers use_cudnn=False, or use --device=cpu."
        )
    parts = (*nodes, *graph.library.function)
    if any(MUST_COMPILE in part.attr and part.attr[MUST_COMPILE].b for part in parts):
        problems.append(
            "A function in the export must be compiled, and the stock server has no XLA. Remove "
            "jit_compile=True from the model's code."
        )
    return problems


def signature_problems(meta_graph: Any, schema: Schema, has_sets: bool = False) -> list[str]:
    """Lists missing signatures, wrong names, and tensors that the server could not batch."""
    decided = signatures.OUTPUTS + (signatures.CANDIDATES,) * has_sets
    expected = {
        signatures.DEFAULT: (set(signatures.by_name(schema.synthetic_inputs(1))), decided),
        signatures.SCORE: ({signatures.SCORE}, ("accepted",)),
    }
    expected |= dict.fromkeys(signatures.retyped_columns(schema), expected[signatures.DEFAULT])
    if encoded := signatures.encoded_signature(schema):
        expected[encoded] = ({encoded}, decided)
    problems = []
    for name, (inputs, outputs) in expected.items():
        signature = meta_graph.signature_def.get(name)
        if signature is None:
            problems.append(f"The export has no signature {name}.")
        elif (set(signature.inputs), set(signature.outputs)) != (inputs, set(outputs)):
            problems.append(
                f"The signature {name} takes {sorted(signature.inputs)} and gives "
                f"{sorted(signature.outputs)}, not {sorted(inputs)} and {sorted(outputs)}."
            )
        else:
            problems.extend(
                f"In the signature {name}, {key} has no batch axis, so the server cannot batch it."
                for key, tensor in (*signature.inputs.items(), *signature.outputs.items())
                if [dim.size for dim in tensor.tensor_shape.dim[:1]] != [-1]
            )
    return problems


Serve = Callable[[Batch], Mapping[str, np.ndarray]]

_CLIMBS = 10
_POINTS = 7
_ROUNDS = 7  # Each narrows the gap eightfold, so together they reach float32's last digits.


def crossing(serve: Serve, probes: Batch, answers: Mapping[str, np.ndarray]) -> Batch | None:
    """Bisects between an accepted and a rejected input, showing every step to `serve`.

    Returns:
        Inputs a little to each side of the change, or None if all that was tried is on one side.
        They keep some distance, as SCTD's score jumps there and rounding decides exactly where.
    """
    probes, answers = _both_sides(serve, probes, dict(answers))
    accepted = answers["accepted"]
    if accepted.all() or not accepted.any():
        return None
    ends = taken(probes, [int(accepted.argmax()), int(accepted.argmin())])
    low, high = 0.0, 1.0
    for _ in range(_ROUNDS):
        steps = np.linspace(low, high, _POINTS + 2)
        first_rejected = 1 + int(np.argmin([*serve(_along(ends, steps[1:-1]))["accepted"], False]))
        low, high = steps[first_rejected - 1], steps[first_rejected]
    return _along(ends, np.clip(low + np.array([-1e-2, -1e-3, 1e-3, 1e-2]), 0, 1))


def _both_sides(serve: Serve, probes: Batch, answers: Batch) -> tuple[Batch, Batch]:
    """While all probes get one decision, varies the one that comes closest to the other."""
    generator = np.random.default_rng(0)
    for _ in range(_CLIMBS):
        if answers["accepted"].any() != answers["accepted"].all():
            break
        order = np.argsort(-answers["score"] if answers["accepted"].all() else answers["score"])
        children = {}
        for name, values in probes.items():
            others = values[generator.choice(order, 8)]
            is_kept = generator.random(others.shape) < 0.7
            children[name] = np.where(is_kept, values[order[:1]], others)
        probes, answers = joined([probes, children]), joined([answers, serve(children)])
    return probes, answers


def _along(ends: Batch, steps: np.ndarray) -> Batch:
    """Returns points from the first row to the second. Texts and ids switch one after another."""
    points = {}
    for index, (name, values) in enumerate(ends.items()):
        if values.dtype.kind != "f":
            points[name] = values[(steps > (index + 0.5) / len(ends)).astype(int)]
        else:
            share = steps.reshape(-1, *[1] * (values.ndim - 1))
            points[name] = ((1 - share) * values[:1] + share * values[1:]).astype(np.float32)
    return points
