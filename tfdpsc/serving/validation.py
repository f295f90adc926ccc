"""Checks an export before it is pushed. It reads no record, so its verdict says nothing of them."""

import contextlib
import multiprocessing
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError
from tensorflow.core.protobuf import saved_model_pb2

from tfdpsc.errors import UnmetError, reraise_shortage
from tfdpsc.models.tf_internals import nodes_of
from tfdpsc.selection.rules import Rule
from tfdpsc.selection.scores import Method
from tfdpsc.selection.selector import Selector
from tfdpsc.serving import c_api, signatures, synthetic
from tfdpsc.serving.signatures import Batch, joined, taken

_PROBES = 24
_TOLERANCE = 2e-3
_CURE = "Check the model's own layers, if it has any; otherwise this is a bug in tfdpsc."
# By the start of their names: what the stock server lacks, and the cure.
_LACKING = {
    ("PyFunc", "EagerPyFunc"): "calls back into Python ({}), which a server cannot do. Replace "
    "tf.py_function and tf.numpy_function with TensorFlow operations.",
    ("Xla", "_Xla"): "uses XLA operations ({}), and the stock server has no XLA. Build it from "
    "plain TensorFlow operations, and not through jax2tf.",
    ("Cudnn",): "uses cuDNN operations ({}), which a server without a GPU cannot run. Give its "
    "recurrent layers use_cudnn=False, or use --device=cpu.",
}
# It has no GPU and no XLA, and oneDNN is off unless the CPU is a recent one of Intel's.
_STOCK_SERVER = {"CUDA_VISIBLE_DEVICES": "-1", "TF_XLA_FLAGS": "", "TF_ENABLE_ONEDNN_OPTS": "0"}
# Where the C library lies outside the package, the Python extension is linked to it.
_TF = Path(tf.__file__).parent
_LIBRARIES = [*_TF.glob("libtensorflow_cc.*"), *_TF.glob("python/_pywrap_tensorflow_internal.*")]
Run = Callable[[str, Batch], Batch]  # From a signature's name and its inputs to all its outputs.


class RuntimeRefusal(RuntimeError):
    """The runtime could not load the export, or could not run a request."""


def find_problems(folder: Path, selector: Selector, method: Method, rule: Rule) -> list[str]:
    """Returns every reason not to serve an export, which must agree with this offline model.

    Raises:
        UnmetError: The checking process died, which is no verdict on the export.
    """
    try:
        problems = graph_problems(read_meta_graph(folder))
    except (OSError, DecodeError, IndexError) as error:
        reraise_shortage(error)
        return [f"The export has no readable saved_model.pb. Delete {folder.parent} to redo it."]
    if problems:
        return problems
    stage = "to load the export"
    try:
        with isolated(folder) as run:
            for stage, found in _Checks(run, selector, method, rule).by_stage(folder).items():  # noqa: B007
                problems.extend(found)
    except RuntimeRefusal as error:
        cause = " ".join(str(error).split())[:400].rstrip(".")
        problems.append(f"The C++ runtime fails {stage}: {cause}.")
    return [*problems, _CURE] if problems else []


def graph_problems(meta_graph: Any) -> list[str]:
    """Lists the operations that the stock server lacks."""
    nodes, problems = nodes_of(meta_graph.graph_def), []
    for starts, problem in _LACKING.items():
        if names := sorted({node.op for node in nodes if node.op.startswith(starts)}):
            problems.append(f"The model {problem.format(', '.join(names))}")
    return problems


class _Checks:
    """The checks that run the export. Each yields its problems."""

    def __init__(self, run: Run, selector: Selector, method: Method, rule: Rule) -> None:
        self._run, self._selector, self._method, self._rule = run, selector, method, rule
        self._schema, self._threshold = selector.schema, np.float32(rule.threshold)
        self._probes = synthetic.varied_inputs(self._schema, _PROBES)
        self._seen: list[Batch] = []

    def by_stage(self, folder: Path) -> dict[str, Iterator[str]]:
        """Returns the checks in order, by the words for a failure of the runtime in each."""
        return {
            "on scores": self._at_threshold(),
            "on ordinary inputs": self._against_offline(),
            "a whole batch for one extreme or unknown value": self._beside_hostile_rows(),
            "on encoded inputs": self._other_signatures(),
            "on a warm-up request": self._warm_up(folder),
            "to be consistent": self._inconsistencies(),
        }

    def _serve(self, inputs: Batch, signature: str = signatures.DEFAULT) -> Batch:
        """Also requires every output, with the axis of rows along which the server batches."""
        answers, rows = self._run(signature, inputs), len(next(iter(inputs.values())))
        has_sets = self._rule.set_threshold is not None
        for name in signatures.OUTPUTS + (signatures.CANDIDATES,) * has_sets:
            shape = (rows, len(self._schema.classes)) if name in signatures.BY_CLASS else (rows,)
            if (found := np.shape(answers.get(name, ()))) != shape:
                raise RuntimeRefusal(f"{name} has shape {found}, not {shape}")
        self._seen.append(answers)
        return answers

    def _at_threshold(self) -> Iterator[str]:
        above = np.nextafter(self._threshold, np.float32(np.inf))
        if abs(above) < (tiny := np.finfo(np.float32).tiny):
            above = tiny  # The runtime reads denormal numbers as zero.
        scores = {signatures.SCORE: np.array([self._threshold, above, np.nan], np.float32)}
        if self._run(signatures.SCORE, scores)["accepted"].tolist() != [True, False, False]:
            yield "The export must accept a score of exactly the threshold, not the next float32."

    def _against_offline(self) -> Iterator[str]:
        inputs = joined([self._probes, *synthetic.around_threshold(self._serve, self._probes)])
        served = self._serve(inputs)
        raw = inputs if self._schema.columns or self._schema.arrays else inputs["inputs"]
        # On the device that calibrated, whose scores the threshold was chosen for.
        scored = self._selector.score([raw], {"": self._method})[""]
        offline = self._rule.apply(scored.logits, scored.score)
        differs = ~self._close(served["score"], offline["score"])
        is_clear = ~self._close(offline["score"], self._threshold)
        for name in offline.keys() & {"accepted", signatures.CANDIDATES}:
            differs |= is_clear & (served[name] != offline[name]).reshape(len(differs), -1).any(1)
        # Where a checkpoint is undecided, rounding alone moves SCTD's score by a whole step.
        if differs.sum() > len(differs) // 16:
            yield f"The export's scores differ from the offline ones on {differs.sum()} inputs."
        chances, rows = served["probabilities"], np.arange(len(differs))
        of_offline_class = chances[rows, offline["probabilities"].argmax(axis=1)]
        is_answered = served["accepted"] & offline["accepted"]
        # Rounding may tip an input that lies on the border between two answers.
        others = np.sum(is_answered & (served["prediction"] != offline["prediction"]))
        if others > len(rows) // 16 or np.any(of_offline_class < chances.max(axis=1) - _TOLERANCE):
            yield "The export predicts other classes than the offline model."
        elif not np.allclose(chances, offline["probabilities"], atol=5 * _TOLERANCE):
            yield "The export's probabilities differ from the offline ones."

    def _beside_hostile_rows(self) -> Iterator[str]:
        hostile, probes = synthetic.hostile_inputs(self._schema), taken(self._probes, slice(4))
        mixed = self._serve(joined([hostile, probes]))
        has_floats = any(values.dtype.kind == "f" for values in hostile.values())
        if self._schema.kind != "table" and has_floats and mixed["accepted"][:3].any():
            yield "The export accepts a row with NaN or an infinity in it."
        apart = joined([taken(mixed, slice(-4, None)), self._serve(taken(probes, [0]))])
        if not self._same(apart, taken(self._serve(self._probes), [0, 1, 2, 3, 0])):
            yield "A row's answer depends on the other rows of its batch."

    def _other_signatures(self) -> Iterator[str]:
        for signature, inputs, default in synthetic.equivalents(self._schema, 4):
            answers = self._serve(inputs, signature)
            if not self._same(taken(answers, slice(4)), self._serve(default)):
                yield f"The signature {signature} answers differently from the default one."
            if answers["accepted"][4:].any():
                yield f"The signature {signature} accepts bytes that it cannot decode."

    def _warm_up(self, folder: Path) -> Iterator[str]:
        """The server refuses a version whose warm-up fails."""
        try:
            answers = [self._run(*request) for request in synthetic.read_requests(folder)]
        except (tf.errors.OpError, DecodeError):
            answers = []
        if not answers:
            yield "The warm-up requests are missing or damaged."

    def _inconsistencies(self) -> Iterator[str]:
        """Holds every answer so far, those from the bisection too, to the exact rules."""
        answers = joined(self._seen)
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
            follows &= ~accepted | (chances[np.arange(len(score)), prediction] == chances.max(1))
        if not follows.all():
            yield "The export's predictions or labels do not follow from its other outputs."

    def _same(self, one: Batch, other: Batch) -> bool:
        """Lets one score of several differ, for the same reason as against the offline model."""
        chances = np.allclose(one["probabilities"], other["probabilities"], atol=_TOLERANCE)
        return chances and np.sum(~self._close(one["score"], other["score"])) <= 1

    def _close(self, one: np.ndarray, other: np.ndarray | np.float32) -> np.ndarray:
        # Confident scores are tiny and their order matters, so the comparison is relative.
        return np.isclose(one, other, rtol=5 * _TOLERANCE, atol=1e-3 * abs(float(self._threshold)))


def read_meta_graph(folder: Path) -> Any:
    """Returns an export's MetaGraphDef, without loading it."""
    saved = saved_model_pb2.SavedModel.FromString((folder / "saved_model.pb").read_bytes())
    return saved.meta_graphs[0]


@contextlib.contextmanager
def isolated(folder: Path) -> Iterator[Run]:
    """Loads a SavedModel in a child process that has only the C++ runtime, as a server has.

    Raises:
        RuntimeRefusal: From the loading, and from what is yielded.
        UnmetError: The process died. That is no verdict, since the fault may be the machine's.
    """
    known, (ours, theirs) = read_meta_graph(folder).signature_def, multiprocessing.Pipe()
    command: Any = [sys.executable, "-S", c_api.__file__, _LIBRARIES[0], folder]

    def answer_to(request: Any) -> list[c_api.Tensor]:
        try:
            if request:
                ours.send(request)
            answer = ours.recv()
        except (EOFError, OSError):
            status, _ = process.wait(), log.seek(0)
            last_line = log.read().decode(errors="replace").strip().rpartition("\n")[2]
            raise UnmetError(
                f"The process that checks the export ended with status {status} "
                f"({last_line or 'no message'}). If memory ran out, free some and run this again."
            ) from None
        if isinstance(answer, str):
            raise MemoryError(answer) if "OOM when allocating" in answer else RuntimeRefusal(answer)
        return answer

    def run(name: str, inputs: Batch) -> Batch:
        if name not in known or set(inputs) != set(known[name].inputs):
            raise RuntimeRefusal(f"it has no signature {name} that takes {sorted(inputs)}")
        protos = {key: tf.make_tensor_proto(x).SerializeToString() for key, x in inputs.items()}
        feeds = {known[name].inputs[key].name: proto for key, proto in protos.items()}
        fetches = {key: tensor.name for key, tensor in known[name].outputs.items()}
        tensors = answer_to((feeds, list(fetches.values())))
        return {key: _received(*tensor) for key, tensor in zip(fetches, tensors, strict=True)}

    with ours, theirs, tempfile.TemporaryFile() as log:
        options: Any = {"stdout": log, "stderr": log, "pass_fds": [theirs.fileno()]}
        command.append(str(theirs.fileno()))
        process = subprocess.Popen(command, env=os.environ | _STOCK_SERVER, **options)
        try:
            theirs.close()  # Or the child's end would go unnoticed.
            answer_to(None)
            yield run
        finally:
            process.kill()
            process.wait()


def _received(code: int, shape: list[int], content: Any) -> np.ndarray:
    read = np.array if code == tf.string else np.frombuffer
    return read(content, tf.as_dtype(code).as_numpy_dtype).reshape(shape)
