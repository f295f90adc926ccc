"""`tfdpsc predict`: writes a pushed model's decisions on a file of inputs as CSV."""

import csv
import dataclasses
import io
import sys
import tempfile
from pathlib import Path

from tfdpsc import files
from tfdpsc.data.source import Source, read_for_prediction
from tfdpsc.errors import InputError
from tfdpsc.evaluation.table_cells import escape_formula
from tfdpsc.launch.cli.command import Command, Group, Options, require

_NOTATION = ("header", "decimal", "date_order", "sheet")


@dataclasses.dataclass(frozen=True)
class Request:
    """The model and the files.

    Attributes:
        output_dir: A finished run.
        data: The inputs, with or without labels. Where they have splits, the test split.
        predictions: The CSV file to write. By default the rows are printed.
        version: The pushed version to use. By default the newest.
    """

    output_dir: str
    data: str
    predictions: str | None = None
    version: int | None = None


def _act(options: Options) -> None:
    require(options, "output_dir", "the folder of a finished run")
    require(options, "data", "the inputs to predict for")
    notation = {name: options.pop(name) for name in _NOTATION if name in options}
    request = Request(**options)
    target = Path(request.predictions).expanduser() if request.predictions else None
    if target and target.resolve() == Path(request.data).expanduser().resolve():
        raise InputError("--predictions would overwrite --data. Give another file.")
    from tfdpsc.serving.predictions import PushedModel

    model = PushedModel(Path(request.output_dir).expanduser() / "serving", request.version)
    with tempfile.TemporaryDirectory() as scratch:
        records = read_for_prediction(request.data, model.schema, Path(scratch), **notation)
        answers = model.predict(records)

    columns = {
        "prediction": answers.prediction,
        "label": [escape_formula(label) for label in answers.label],
        "accepted": answers.accepted,
        "score": answers.score.tolist(),
        "top_class": answers.top_class,
    }
    if records.names is not None:
        columns["file"] = [escape_formula(name) for name in records.names]
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([columns, *zip(*columns.values(), strict=True)])
    if target is None:
        print(text.getvalue(), end="")
    else:
        target.parent.mkdir(parents=True, exist_ok=True)
        with files.atomic_write(target) as file:
            file.write(text.getvalue().encode(errors="replace"))
    print(
        f"Version {model.folder.name} accepted {answers.accepted.sum():,} of {len(records):,} "
        f"rows. {model.privacy}",
        file=sys.stdout if target else sys.stderr,
    )


COMMAND = Command(
    "predict",
    "Writes the pushed model's decisions: prediction, label, accepted, score and top_class.",
    [Group(Request), Group(Source, only=_NOTATION)],
    _act,
)

if __name__ == "__main__":
    sys.exit(COMMAND.main())
