"""What a classifier and a dry run say of themselves, as text and in a notebook."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tfdpsc.components.progress import duration
from tfdpsc.errors import printable
from tfdpsc.evaluation.tables import plan_text
from tfdpsc.privacy.report import Privacy

if TYPE_CHECKING:
    from tfdpsc.components.artifacts import Model
    from tfdpsc.components.pipeline import Forecast
    from tfdpsc.selection.rules import Decision

_MOST_CLASSES = 8


def facts(
    classes: Sequence[str], privacy: Privacy, model: "Model", decision: "Decision | None"
) -> dict[str, str]:
    """Describes a classifier by what its privacy report covers, so a notebook may be shared."""
    names = ", ".join(map(repr, classes[:_MOST_CLASSES]))
    more = len(classes) - _MOST_CLASSES
    found = {"classes": names + f" and {more} more" * (more > 0), "privacy": str(privacy)}
    if privacy.steps:
        held = f"; the model holds {model['updates']} updates" * (model["updates"] < privacy.steps)
        found["training"] = plan_text(privacy) + held
    found["rejection"] = "none yet: call `calibrate`"
    if decision is not None:
        found["rejection"] = (
            f"by {decision.method}, answering about {decision.estimated_coverage:.0%} of inputs"
        )
    return found


def as_text(title: str, facts: Mapping[str, str]) -> str:
    return printable("\n".join([title, *(f"  {name}: {text}" for name, text in facts.items())]))


def as_html(
    title: str, facts: Mapping[str, str], history: Mapping[str, Any], kept_step: int | None
) -> str:
    """Returns a table of the facts, and the learning curve if there is one."""
    from tfdpsc.evaluation import pages

    return pages.render("classifier.html", facts=facts, history=history, last_step=kept_step)


def forecast_text(forecast: "Forecast") -> str:
    """Describes a dry run, for a command and for `fit`."""
    lines = {
        "Privacy": str(forecast.privacy),
        "Limit": f"ε = {forecast.limit:g} in all",
        "Plan": plan_text(forecast.privacy),
        "Model": f"{forecast.family}, with no unsafe layers; {forecast.engine} engine",
        "Estimated training time": duration(forecast.seconds),
        "Calibration": f"about {forecast.calibration_rows:,.0f} records",
    }
    if forecast.problems:
        lines["Problems"] = " ".join(forecast.problems)
    return as_text("Dry run: nothing was spent.", lines)
