"""Renders self-contained HTML pages from the Jinja2 templates in `templates/`.

Every value is escaped, so a class name from the data can never become markup.
"""

import base64
import io
from typing import Any

import jinja2
from matplotlib.figure import Figure

from tfdpsc.evaluation.tables import cell_text, percent

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("tfdpsc.evaluation"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    keep_trailing_newline=True,
)
_TEMPLATES.filters["cell_text"] = cell_text
_TEMPLATES.filters["percent"] = percent


def render(template: str, **values: Any) -> str:
    """Returns the page that the template of this file name makes of the values."""
    return _TEMPLATES.get_template(template).render(values)


def png_uri(figure: Figure) -> str:
    """Returns a figure as a `data:` URI, which an `<img>` shows without loading a file."""
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=130, metadata={"Software": None})
    return "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()
