"""The Python interface. It runs the same components, ledger and checks as the commands."""

import contextlib
import dataclasses
import os
import shutil
import tempfile
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf

from tfdpsc.components import held_out
from tfdpsc.components.artifacts.selection import load_selector
from tfdpsc.components.distributed.chief import Chief
from tfdpsc.components.orchestration.folder import open_folder, read_folder
from tfdpsc.components.orchestration.inputs import GivenData, ModelSource
from tfdpsc.components.orchestration.settings import Settings
from tfdpsc.components.pipelines import calibration, outputs, preflight, shipping, standard
from tfdpsc.components.pipelines.finished import Finished
from tfdpsc.components.pipelines.run import Request, run_pipeline
from tfdpsc.components.pipelines.run_state import stored
from tfdpsc.components.pipelines.spending import pay_for
from tfdpsc.data.source import dataset_from_memory, records_from_memory
from tfdpsc.errors import InputError, UnmetError
from tfdpsc.models.input_spec import input_spec
from tfdpsc.privacy.reporting.report import Privacy
from tfdpsc.selection.decision import Decision
from tfdpsc.selection.rules import rule_of
from tfdpsc.selection.settings import Target, class_entries
from tfdpsc.selection.subgroups import Subgroups
from tfdpsc.serving.predictions import Predictions, answer_all

Location = str | os.PathLike[str]


class Classifier:
    """A privately trained model that can reject. Make one with `fit` or `load`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder.absolute()
        self._state, self._settings = outputs.latest(self._folder)
        self._schema = stored(self._state.schema).schema
        self._decide: Any = None

    @property
    def classes(self) -> tuple[str, ...]:
        """The class names, by index."""
        return self._schema.classes

    @property
    def model(self) -> Any:
        """A copy of the last training step's Keras model; of the first member, for an ensemble."""
        return stored(self._state.models[0]).network().model

    @property
    def privacy(self) -> Privacy:
        """The guarantee for the model as it now stands."""
        return Privacy(**outputs.privacy_report(read_folder(self._folder), self._state)["privacy"])

    @property
    def method(self) -> str:
        """The selection method that calibration chose."""
        return self._decision().method

    @property
    def threshold(self) -> float:
        """An input is accepted if its score is at most this."""
        return self._decision().threshold

    def calibrate(
        self,
        x: Any = None,
        y: Any = None,
        *,
        target_coverage: float | None = None,
        target_risk: float | None = None,
        confidence: float = 0.95,
        method: str | None = None,
        groups: Any = None,
        public: bool = False,
        target_class_risk: float | Mapping[Any, float] | None = None,
        target_precision: float | Mapping[Any, float] | None = None,
        certify_by: str | None = None,
    ) -> "Classifier":
        """Chooses the decision rule, stores it with the run, and returns this classifier.

        Held-out data is read once, privately, within the model's ε. A later call with the same
        data, or with none, reuses that release and costs nothing, if the release covers its
        target. With two classes it covers all but another `certify_by`. A further one is announced.

        Args:
            x: Inputs that training has not seen. By default, the last calibration data or the
                run's own calibration split.
            y: Their labels or, for a DataFrame, the label column's name.
            target_coverage: The share of inputs to answer, 0.8 by default.
            target_risk: In its place, the error rate on accepted inputs to certify.
            confidence: The least chance that all the certificates hold together.
            method: Another method that needs no further training.
            groups: Each row's person, if training had them.
            public: Whether `x` needs no protection. A part of the training data always keeps it.
            target_class_risk: For each true class, the share of its inputs that may get a wrong
                answer, as in `{"yes": 0.2, "no": 0.1}`. One number stands for every class.
            target_precision: In the same form, the share of each answer that must be right.
            certify_by: A column in each of whose subgroups the certificates must hold: `"sex"`,
                `"sex:F,M"` for these values, or `"age@40,60"` for these cuts.

        Raises:
            UnmetError: The target cannot be certified. The classifier stays as it was.
        """
        old = self._settings
        by_class = class_entries(target_class_risk), class_entries(target_precision)
        splits = {*old.public.public} - {"calibration"} | ({"calibration"} if public else set())
        settings = dataclasses.replace(
            old,
            target=Target(target_coverage, target_risk, confidence, *by_class, certify_by),
            method=dataclasses.replace(old.method, method=method or old.method.method),
            public=dataclasses.replace(old.public, public=tuple(splits)),
        )
        if (x is None) != (y is None):
            raise InputError("Calibration needs both x and y, or neither.")
        with open_folder(self._folder) as runner:
            state = Finished(self._state, old).continued(settings)
            if x is not None:
                records = records_from_memory(x, y, self._schema, groups)
                by = settings.target.certify_by
                column = Subgroups.parse(by, self._schema).column if by else None
                examples = held_out.from_memory(runner, state.examples, records, column)
                state = dataclasses.replace(state, held_out=examples)
            elif self._state.release is not None:
                # The records are the last ones, and so is their protection.
                settings = dataclasses.replace(settings, public=old.public)
                if public and "calibration" not in old.public.public:
                    held_out.warn_still_protected("calibration")
            state = calibration.wire_calibration(runner, state, settings)
            preflight.check(runner, state, None, settings)
            pay_for(runner, state, settings)
            assert state.decision is not None
            problems = runner.get(state.decision)["problems"]
            if problems and self._state.decision and stored(self._state.decision).decision:
                state, settings = self._state, old
            shipping.finish(runner, state, settings, "evaluate")
        self._state, self._settings = outputs.latest(self._folder)
        self._decide = None
        if problems:
            raise UnmetError(" ".join(problems))
        return self

    def predict(self, x: Any) -> Predictions:
        """Decides on raw inputs, exactly as the exported model does."""
        if self._decide is None:
            decision, state = self._decision(), self._state
            selector = load_selector(stored(state.schema), [stored(m) for m in state.models])
            method = stored(state.methods).build(selector)[decision.score]
            self._decide = tf.function(
                lambda inputs: selector.decide(inputs, method, rule_of(decision)),
                input_signature=[input_spec(self._schema)],
                autograph=False,
            )
        return answer_all(self._decide, records_from_memory(x, None, self._schema), self._schema)

    def export(self, directory: Location) -> Path:
        """Pushes a validated SavedModel as `directory/<next version>`, and returns that path."""
        self._decision()
        with open_folder(self._folder) as runner:
            pay_for(runner, self._state, self._settings)
            summary = shipping.finish(runner, self._state, self._settings, "evaluate")
            if summary["strict"] and summary["unmet"]:
                raise UnmetError(f"{' '.join(summary['unmet'])} Nothing was pushed.")
            return shipping.ship(runner, self._state, Path(directory).expanduser())

    def _decision(self) -> Decision:
        decision = self._state.decision and stored(self._state.decision).decision
        if not decision:
            raise InputError("This classifier has no threshold yet. Call `calibrate` first.")
        return decision


def fit(
    model: Any,
    x: Any,
    y: Any,
    *,
    classes: Sequence[Any] | None = None,
    schema: Any = None,
    groups: Any = None,
    output_dir: Location | None = None,
    **options: Any,
) -> Classifier:
    """Trains a copy of `model` with DP-SGD.

    Args:
        model: A Keras model, whose present weights are taken as public unless `weights="reset"`;
            anything that `--model` takes; or None for the data's default.
        x: An array of inputs, or a pandas DataFrame.
        y: The labels or, for a DataFrame, the label column's name.
        classes: Class names, taken as public.
        schema: For a DataFrame, what `--schema` takes.
        groups: Each row's person, which makes the person the unit of privacy.
        output_dir: Keeps the run, so that it can be resumed and loaded. By default it lives in a
            private temporary folder that goes with the classifier.
        **options: Any flag of `tfdpsc train` by its name, such as `epsilon=3`. All of `x` is
            trained on unless `calibration_fraction` holds some out.
    """
    source, settings = prepared(model, options)
    data = GivenData(dataset_from_memory(x, y, classes=classes, schema=schema, groups=groups))
    return trained(standard.wire_training, data, source, settings, output_dir)


def prepared(model: Any, options: Mapping[str, Any]) -> tuple[ModelSource, Settings]:
    """Checks `fit`'s arguments. Not part of the public interface."""
    is_named = model is None or isinstance(model, str | os.PathLike)
    given = {k: os.fspath(v) if isinstance(v, os.PathLike) else v for k, v in options.items()}
    if isinstance(weights := given.get("class_weights"), dict):
        given["class_weights"] = [f"{name}:{weight}" for name, weight in weights.items()]
    if is_named and model is not None:
        given["model"] = os.fspath(model)
    settings = Settings.of({"calibration_fraction": 0.0, "test_fraction": 0.0, **given})
    limits = dataclasses.replace(settings.limits, strict=False)
    if settings.target != Target() or any(vars(limits).values()):
        raise InputError("`fit` only trains. Give the target to the classifier's `calibrate`.")
    if settings.held_out.calibration_data is not None:
        raise InputError("`fit` only trains. Give held-out data to the classifier's `calibrate`.")
    if settings.distribution.distribute == "multi_worker":
        raise InputError("Several workers need the command line. Use `tfdpsc train` on each.")
    return ModelSource(settings.model, None if is_named else model), settings


def trained(
    wire: standard.Wire,
    data: GivenData,
    source: ModelSource,
    settings: Settings,
    output_dir: Location | None,
) -> Classifier:
    """Runs a training stage. Not part of the public interface."""
    folder = Path(output_dir or tempfile.mkdtemp(prefix="tfdpsc-")).expanduser()
    with contextlib.ExitStack() as cleanup:
        if output_dir is None:
            cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
        request = Request(folder, data, source, settings, "train", wire)
        run_pipeline(request, Chief(settings.distribution.group()))
        classifier = Classifier(folder)
        weakref.finalize(classifier, cleanup.pop_all().close)
    return classifier


def load(output_dir: Location) -> Classifier:
    """Opens the classifier of a finished run. Like a pickle, a run's folder may hold code."""
    return Classifier(Path(output_dir).expanduser())
