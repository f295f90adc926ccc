"""Pusher: exports a model, tries the export, and ships it as the next version."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tfdpsc.components import keys, publishing
from tfdpsc.components.artifacts import ChosenRule, ModelBlessing, bless
from tfdpsc.components.cache import Properties
from tfdpsc.components.component import Channel, StandardComponent
from tfdpsc.components.run import Job, Run
from tfdpsc.errors import UnmetError
from tfdpsc.privacy.report import seal
from tfdpsc.selection.rules import rule_of
from tfdpsc.serving import versions

_SAVED_MODEL = "Format-Serving"  # TFX's name.


class Pusher(StandardComponent):
    """The shipper, which exports and validates a model that all bless, into `<output_dir>/serving`.

        Pusher(decision=decision, blessings=[evaluator.outputs["blessing"]])

    Args:
        decision: The Calibrator's.
        blessings: The Evaluator's, and every one that a component of your own gives.
    """

    OUTPUTS = {}

    def __init__(
        self, *, decision: Channel[ChosenRule], blessings: Sequence[Channel[ModelBlessing]]
    ) -> None:
        super().__init__()
        self.decision = self._wired("decision", decision, ChosenRule)
        self.blessings = self._all_wired("blessings", blessings, ModelBlessing)
        self.destination: Path | None = None  # In place of the run's own.

    def push(self, run: Run) -> Path:
        """Returns the version's folder. An export that is the newest there already is not copied.

        Raises:
            UnmetError: A server could not run the export, or it decides otherwise than the model.
        """
        assert run.methods is not None and run.decision is not None
        methods, decision = run.methods, run.decision.decision
        report, own = publishing.privacy_report(run), run.account.of_folder()

        def served() -> tuple[Any, Any, Any]:
            assert decision is not None
            return run.selector(), methods.build(run.selector())[decision.score], rule_of(decision)

        def write(job: Job) -> Properties:
            from tfdpsc.evaluation import pages
            from tfdpsc.serving import saved_model

            folder = job.folders["export"] / _SAVED_MODEL
            saved_model.write_saved_model(*served(), folder)
            pages.write_card(report, run.schema.schema, folder)
            seal(report, folder)
            return {}

        def validate(job: Job) -> Properties:
            """Uses made-up inputs, so that its blessing says nothing about the data."""
            from tfdpsc.serving import validation

            problems = validation.find_problems(export.path / _SAVED_MODEL, *served())
            return {"blessing": bless(job.folders["blessing"], problems)}

        model = {name: getattr(run, name) for name in ("schema", "models", "methods", "decision")}
        # Versions of libraries and other folders' spends are no reason to ship again.
        facts = (
            *sorted(own.entries),
            str(own.shared),
            *report["public"],
            *publishing.not_covered(run),
            *([str(report["gate"])] if "gate" in report else []),
        )
        export = run.cached(keys.EXPORT, write, **model, report_key=facts)
        if problems := run.cached(keys.VALIDATION, validate, export=export, **model)["problems"]:
            raise UnmetError(" ".join(problems))
        return versions.push(export.path / _SAVED_MODEL, self.destination or run.folder / "serving")
