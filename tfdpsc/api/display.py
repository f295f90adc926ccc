"""What a classifier and a dry run say of themselves, as text and in a notebook."""

import html
from collections.abc import Mapping, Sequence
from typing import Any

from tfdpsc.components.artifacts import Model
from tfdpsc.components.pipeline import Forecast
from tfdpsc.components.progress import duration
from tfdpsc.privacy.report import Privacy
from tfdpsc.selection.rules import Decision

_MOST_CLASSES = 8


def facts(
    classes: Sequence[str], privacy: Privacy, model: Model, decision: Decision | None
) -> dict[str, str]:
    """Describes a classifier by what its privacy report covers, so a notebook may be shared."""
    names = ", ".join(map(repr, classes[:_MOST_CLASSES]))
    more = len(classes) - _MOST_CLASSES
    found = {"classes": names + f" and {more} more" * (more > 0), "privacy": str(privacy)}
    if privacy.steps:
        made = f", of which the model holds {model['updates']}" * (model["updates"] < privacy.steps)
        found["training"] = f"{privacy.steps} steps{made}, {_plan(privacy)}"
    found["rejection"] = "none yet: call `calibrate`"
    if decision is not None:
        found["rejection"] = (
            f"by {decision.method}, answering about {decision.estimated_coverage:.0%} of inputs"
        )
    return found


def as_text(title: str, facts: Mapping[str, str]) -> str:
    return "\n".join([title, *(f"  {name}: {text}" for name, text in facts.items())])


def as_html(
    title: str, facts: Mapping[str, str], history: Mapping[str, Any], kept_step: int | None
) -> str:
    """Returns a table of the facts, and the learning curve if there is one."""
    cell = 'style="text-align: left"'
    rows = "".join(
        f"<tr><th {cell}>{html.escape(name)}</th><td {cell}>{html.escape(text)}</td></tr>"
        for name, text in facts.items()
    )
    shown = f"<p><b>{html.escape(title)}</b></p><table>{rows}</table>"
    if not history:
        return shown
    from tfdpsc.evaluation import page, plots

    source = page.png_uri(plots.learning_figure(history, kept_step))
    return f'{shown}<img alt="The learning curve" width="640" src="{source}">'


def forecast_text(forecast: Forecast) -> str:
    privacy = forecast.privacy
    found = {
        "privacy": str(privacy),
        "limit": f"ε = {forecast.limit:g} in all",
        "training": f"{privacy.steps} steps, {_plan(privacy)}",
        "model": f"{forecast.family}, on the {forecast.engine} engine",
        "time": f"about {duration(forecast.seconds)}",
    }
    if forecast.problems:
        found["problems"] = " ".join(forecast.problems)
    return as_text("Dry run: nothing was spent.", found)


def _plan(privacy: Privacy) -> str:
    batch = f"expected batch {privacy.expected_batch_size:g}"
    if privacy.l2_norm_clip is None:
        return batch
    return f"{batch}, σ = {privacy.noise_multiplier:.3g}, clip norm {privacy.l2_norm_clip:g}"
