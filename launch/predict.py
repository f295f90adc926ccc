"""Writes the pushed model's decisions: prediction, label, accepted, score and top_class.

Example:
    tfdpsc predict --output_dir=out --data=new.csv --predictions=answers.csv
"""

import csv
import dataclasses
import io
import logging
import sys
import tempfile
from pathlib import Path

from tfdpsc import files
from tfdpsc.data.reading import read
from tfdpsc.data.source import READING_OPTIONS, Source
from tfdpsc.errors import InputError
from tfdpsc.evaluation.tables import escape_formula
from tfdpsc.launch.command import Command, Group, Options
from tfdpsc.launch.terminal import say

_LOG = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class PredictFlags:
    """The model and the files.

    Attributes:
        output_dir: A finished run.
        data: The inputs, with or without labels. Where they have splits, the test split.
        predictions: The CSV file to write. By default the rows are printed.
        version: The pushed version to use. By default the newest.
        keep_columns: Columns of the input, such as an identifier, to append to each line.
        probabilities: Appends p_CLASS, the model's probability, for each class.
        explain: Appends `reasons`: the cells or words that moved each row's log-odds most, or why
            the row was rejected.
    """

    output_dir: str
    data: str
    predictions: str | None = None
    version: int | None = None
    keep_columns: tuple[str, ...] = ()
    probabilities: bool = False
    explain: bool = False


def _act(flags: PredictFlags, notation: Options) -> None:
    target = Path(flags.predictions).expanduser() if flags.predictions else None
    if target and target.resolve() == Path(flags.data).expanduser().resolve():
        raise InputError("--predictions would overwrite --data. Give another file.")
    from tfdpsc.serving import reasons
    from tfdpsc.serving.predictions import PushedVersion, with_rejected_rows

    model = PushedVersion(Path(flags.output_dir).expanduser() / "serving", flags.version)
    with tempfile.TemporaryDirectory() as scratch:
        rows = read(Source(flags.data, **notation), model.schema, scratch=Path(scratch))
        table, kept = rows.table, {}
        for wanted in flags.keep_columns:
            if table is None:
                raise InputError("--keep_columns is for tables, and --data is not one. Remove it.")
            name = table.require(wanted, "Correct --keep_columns.")
            kept[name] = table.as_written(name).each(escape_formula).tolist()
        answers = with_rejected_rows(model.predict(rows.records), rows.is_blank)
        texts = reasons.of_version(model, rows, answers) if flags.explain else None
    if table is not None and rows.is_blank.any():
        first, count = table.number(int(rows.is_blank.argmax())), rows.is_blank.sum()
        message = "%s, row %d has only empty cells. Such rows are rejected: %d in all."
        _LOG.warning(message, table.where, first, count)

    columns = {
        "prediction": answers.prediction,
        "label": [escape_formula(label) for label in answers.label],
        "accepted": answers.accepted,
        "score": answers.score.tolist(),
        "top_class": answers.top_class,
    }
    if answers.candidates is not None:
        columns["candidates"] = [escape_formula(names) for names in answers.candidate_names()]
    if rows.records.names is not None:
        columns["file"] = [escape_formula(name) for name in rows.records.names]
    chances = zip(model.schema.classes, answers.probabilities.T, strict=True)
    last = {f"p_{name}": p.tolist() for name, p in chances} if flags.probabilities else {}
    if texts is not None:
        last["reasons"] = [escape_formula(text) for text in texts]
    for name, cells in kept.items():
        is_taken = name in columns or name in last
        columns[escape_formula(f"input_{name}" if is_taken else name)] = cells
    columns |= last
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([columns, *zip(*columns.values(), strict=True)])
    if target is None:
        say(text.getvalue().removesuffix("\n"))
    else:
        target.parent.mkdir(parents=True, exist_ok=True)
        with files.open_output(target) as file:
            file.write(text.getvalue().encode(errors="replace"))
    say(
        f"Version {model.folder.name} accepted {answers.accepted.sum():,} of "
        f"{len(answers.accepted):,} rows. {model.privacy}",
        sys.stdout if target else sys.stderr,
    )


_GROUPS = [Group(PredictFlags), Group(Source, only=READING_OPTIONS)]
COMMAND = Command("predict", __doc__, _GROUPS, _act)

if __name__ == "__main__":
    raise SystemExit(COMMAND.main())
