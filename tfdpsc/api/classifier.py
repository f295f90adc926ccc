"""A trained classifier. It runs the same pipeline as the commands."""

import functools
import logging
import math
import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas
import tensorflow as tf
from scipy import special

from tfdpsc.api import arguments, callbacks
from tfdpsc.components import gate, public_data, publishing
from tfdpsc.components.for_python import for_python
from tfdpsc.components.progress import Progress
from tfdpsc.components.publishing import Summary
from tfdpsc.components.run import Observer, Run
from tfdpsc.components.settings import Settings
from tfdpsc.components.update import Update
from tfdpsc.components.workflow import Continuation, Forecast, Workflow
from tfdpsc.data.records import Dataset
from tfdpsc.errors import InputError, UnmetError
from tfdpsc.evaluation import measurement, pages, tables
from tfdpsc.models.input_spec import input_spec
from tfdpsc.models.network import Network
from tfdpsc.models.stored import PRIVATE_MARK
from tfdpsc.privacy.report import Privacy
from tfdpsc.selection.rules import Decision, rule_of
from tfdpsc.selection.settings import Target
from tfdpsc.serving import reasons
from tfdpsc.serving.predictions import Predictions, answer_all, with_rejected_rows

_LOG = logging.getLogger(__name__)
Location = str | os.PathLike[str]


class Classifier:
    """A privately trained model that can reject. Make one with `fit` or `load`."""

    def __init__(self, folder: Path) -> None:
        self._open(folder.absolute())

    def _open(self, folder: Path) -> None:
        self._run = run = Run.load(folder)
        self._schema = run.schema.schema
        self._decision = run.rule
        vars(self).pop("_functions", None)

    def __repr__(self) -> str:
        return tables.listing("tfdpsc.Classifier", self._facts())

    def _repr_html_(self) -> str:
        return pages.render("classifier.html", facts=self._facts(), model=self._run.models[0])

    def _facts(self) -> dict[str, str]:
        """Describes it by what its privacy report covers, so that a notebook may be shared."""
        privacy, updates, decision = self.privacy, self._run.models[0]["updates"], self._decision
        names, more = ", ".join(map(repr, self.classes[:8])), len(self.classes[8:])
        facts = {"classes": f"{names} and {more} more" if more else names, "privacy": str(privacy)}
        if privacy.steps:
            facts["training"] = tables.plan_text(privacy, updates)
        facts["rejection"] = "none yet: call `calibrate`"
        if decision:
            share = decision.estimated_coverage
            facts["rejection"] = f"by {decision.method}, answering about {share:.0%} of inputs"
        return facts

    @property
    def history(self) -> dict[str, list[float]]:
        """Each epoch's `step`, `epoch`, `val_loss` and `val_accuracy`, by name.

        It is empty without validation data. For an ensemble it is the first member's.
        """
        found = self._run.models[0]["history"]
        return {name: [math.nan if v is None else v for v in own] for name, own in found.items()}

    @property
    def classes(self) -> tuple[str, ...]:
        """The class names, by index."""
        return self._schema.classes

    @property
    def model(self) -> Any:
        """A copy of the last training step's Keras model; of the first member, for an ensemble.

        It takes what the model that was given takes. So it leaves out the division of uint8
        pixels by 255, or their scaling to `pixel_range`. `raw_model` includes that.
        """
        return self._network().model

    @property
    def raw_model(self) -> Any:
        """The same Keras model for raw inputs, as `predict` takes them: pixels from 0 to 255."""
        return self._network().raw_model()

    @property
    def privacy(self) -> Privacy:
        """The guarantee for the model as it now stands."""
        return Privacy(**publishing.privacy_report(self._run)["privacy"])

    @property
    def method(self) -> str:
        """The selection method that calibration chose."""
        return self._calibrated().method

    @property
    def threshold(self) -> float:
        """An input is accepted if its score is at most this."""
        return self._calibrated().threshold

    @for_python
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
        total_epsilon: float | None = None,
        certify_per: str | None = None,
        error_costs: float | Mapping[Any, float] | None = None,
        reject_cost: float | None = None,
        class_shares: Mapping[Any, float] | None = None,
        target_set_coverage: float | None = None,
    ) -> "Classifier":
        """Chooses the decision rule, stores it with the run, and returns this classifier.

        Held-out data is read once, privately, within the model's ε. A later call with the same
        data, or with none, reuses that release and costs nothing, if the release covers its
        target. With two classes it covers all but another `certify_by`. A further release is a
        new spend, which needs room under the limit.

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
            total_epsilon: A higher limit for all that the folder spends, which is at first the
                `epsilon` of its first training.
            certify_per: With `groups`, what the promises count: `"row"` by default, or `"person"`.
            error_costs: The cost of a wrong answer on each true class, as in `{"yes": 10}`. The
                rule with the least expected cost is chosen, within any certified targets.
            reject_cost: The cost of passing an input to a person.
            class_shares: The classes' shares in use, where the data's differ: `{"ill": 0.03}`.
            target_set_coverage: Adds `candidates`, certified to hold the true class this often.

        Raises:
            UnmetError: The target cannot be certified, or the limit would be passed. The
                classifier stays as it was.
        """
        options = vars(Target()) | arguments.as_options(arguments.options_in(locals()))
        options.pop("groups", None)
        if x is None and y is not None:
            raise InputError("There are labels, but no x. Give both, or neither.")
        declared = {*self._run.settings.public.public}
        if x is not None or self._run.release is None:
            declared = declared | {"calibration"} if public else declared - {"calibration"}
        elif public and "calibration" not in declared:  # The last records keep their protection.
            public_data.warn_still_protected("calibration")
        pipeline = self._pipeline("evaluate", **options | {"public": sorted(declared)})
        if x is not None:
            pipeline.reader.held_out = arguments.held_out(x, y, self._schema, groups)
            pipeline.extra_checks.append(callbacks.check_calibration_data)
        pipeline.keeps_rule = self._decision is not None
        _perform(pipeline)
        self._open(self._run.folder)
        if self._run.decision and (problems := self._run.decision["problems"]):
            raise UnmetError(" ".join(problems))
        return self

    @for_python
    def update(
        self,
        x: Any,
        y: Any = None,
        *,
        groups: Any = None,
        thresholds_only: bool = False,
        dry_run: bool = False,
        verbose: int = 1,
        **options: Any,
    ) -> "Classifier | Forecast":
        """Learns from new records at no further cost in ε, and returns this classifier.

        Whoever has paid already is left out. Some of the others are held out, to choose the rule
        for the same target and to compare the result with the model as it was. If the folder's own
        `serving/` holds this model, the result is pushed there. Otherwise `export` it.

        Args:
            x: The new records, in any form that `calibrate` takes.
            y: Their labels or, for a DataFrame, the label column's name.
            groups: Each row's person, if training had them.
            thresholds_only: Keep the weights, and only choose the rule anew.
            dry_run: Spend nothing, and return the `Forecast`.
            verbose: 0 shows no progress.
            **options: Any other flag of `tfdpsc update` by its name. A Keras loss or optimizer
                that `fit` was given must be given again.

        Raises:
            UnmetError: The result is of no use, or clearly worse. The classifier stays as it was,
                and the same call with `push_anyway=True` takes the result for free.
        """
        records = arguments.held_out(x, y, self._schema, groups)
        is_stopped = (verdict := gate.verdict(self._run)) and verdict.problems
        parent = (self._run.served if is_stopped else None) or self._run
        stage = "export" if (self._run.folder / "serving").is_dir() else "evaluate"
        changes = arguments.as_options(options)
        pipeline = Update(parent, records, changes, stage, trains=not thresholds_only)
        pipeline.preparations.append(arguments.fit_loss)
        with Progress(quiet=not verbose) as session:
            if dry_run:
                return pipeline.forecast(session)
            summary = _perform(pipeline, session)
        if summary["unmet"]:  # `load` must go on giving the model as it was.
            kept = self._pipeline("evaluate" if self._run.decision else "train")
            kept.calibrates = False
            kept.perform()
        publishing.require_met(summary, "The classifier stays as it was.")
        if not pipeline.is_idle:
            self._open(self._run.folder)
        return self

    @for_python
    def predict(self, x: Any) -> Predictions:
        """Decides on raw inputs, exactly as the exported model does."""
        return self._answers(arguments.prediction_rows(x, self._schema))

    @for_python
    def explain(self, x: Any) -> pandas.DataFrame:
        """Gives the reasons for what `predict` does with each row. It spends nothing.

        Returns:
            `reasons` in words and, for a table or a text, each input column's share of the
            log-odds of the class `for` over the class `against`. With `baseline`, the shares add
            up to the log-odds of the served probabilities. With two classes `for` is always the
            second; with more it is the answer, and `against` the runner-up.
        """
        rows, rule = arguments.prediction_rows(x, self._schema), rule_of(self._calibrated())
        columns = reasons.explain(rows, self._answers(rows), rule, self._functions[1])
        return pandas.DataFrame(columns, x.index if isinstance(x, pandas.DataFrame) else None)

    @for_python
    def evaluate(
        self, x: Any, y: Any = None, *, groups: Any = None, report_by: Sequence[str] = ()
    ) -> dict[str, Any]:
        """Measures the classifier on labelled records. It spends nothing and changes nothing.

        The figures are exact, so those of private records are for the data's owner only. Before
        `calibrate` nothing is rejected, and an ensemble is measured by its first member.

        Args:
            x: The inputs.
            y: Their labels or, for a DataFrame, the label column's name.
            groups: Each row's person, if training had them.
            report_by: Columns whose subgroups each get their own figures.

        Returns:
            What summary.json has under `test`, such as `accuracy`, `coverage` and
            `selective_accuracy`, beside its `per_class`, `subgroups` and `warnings`.
        """
        schema, records = self._schema, arguments.labelled_records(x, y, self._schema, groups)
        if decision := self._decision:
            answers = answer_all(self._functions[0], records, schema)
            decided = answers.probabilities, answers.prediction, answers.candidates
        else:
            with tempfile.TemporaryDirectory() as scratch:
                network = self._run.models[0].network()
                logits = callbacks.Measurer(network, records, schema, Path(scratch)).logits()
            decided = special.softmax(logits, axis=1), logits.argmax(axis=1), None
        outcomes = measurement.outcomes_of(records, schema, *decided, decision)
        columns = [report_by] if isinstance(report_by, str) else report_by
        unit, where = self._run.examples["unit"], "On this data"
        found = measurement.measure(outcomes, records, schema, decision, unit, columns, where)
        return found.pop("test") | found

    def _network(self) -> Network:
        network = self._run.models[0].network()
        if self._run.budget.budget.private:
            network.model.name = network.model.name.removesuffix(PRIVATE_MARK) + PRIVATE_MARK
        return network

    def _answers(self, rows: Dataset) -> Predictions:
        answers = answer_all(self._functions[0], rows.records, self._schema)
        return with_rejected_rows(answers, rows.is_blank)

    @functools.cached_property
    def _functions(self) -> tuple[Any, Any]:
        """From raw inputs to the served outputs, and to the logits that the rule gets."""
        decision, selector = self._calibrated(), self._run.selector()
        method, rule = gate.method_of(self._run, decision.score), rule_of(decision)
        decide = tf.function(
            lambda inputs: selector.decide(inputs, method, rule),
            input_signature=[input_spec(self._schema)],
            autograph=False,
        )
        return decide, functools.partial(selector.logits, method=method)

    @for_python
    def export(self, directory: Location, *, push_anyway: bool = False) -> Path:
        """Pushes a validated SavedModel as `directory/<next version>`, and returns that path.

        Raises:
            UnmetError: A limit is not met or, without `push_anyway`, the gate stopped the model.
        """
        self._calibrated()
        pipeline = self._pipeline("export", push_anyway=push_anyway)
        pipeline.calibrates, pipeline.destination = False, Path(directory).expanduser()
        publishing.require_met(_perform(pipeline), "Nothing was pushed.")
        assert pipeline.pushed is not None
        return pipeline.pushed

    def _pipeline(self, stage: str, **changes: Any) -> Continuation:
        # The folder knows its shared ledger, and holds any calibration file's records.
        dropped = dict.fromkeys(("ledger", "total_epsilon", "calibration_data"))
        settings = Settings.of(self._run.settings.options() | dropped | changes)
        return Continuation(self._run, settings, stage)

    def _calibrated(self) -> Decision:
        if not self._decision:
            raise InputError("This classifier has no threshold yet. Call `calibrate` first.")
        return self._decision


def _perform(pipeline: Workflow, observer: Observer | None = None) -> Summary:
    """Runs the pipeline, and logs its warnings."""
    summary = pipeline.perform(observer)
    for warning in summary["warnings"]:
        _LOG.warning("%s", warning)
    return summary


@for_python
def load(output_dir: Location) -> Classifier:
    """Opens the classifier of a finished run. Like a pickle, a run's folder may hold code."""
    return Classifier(Path(output_dir).expanduser())
