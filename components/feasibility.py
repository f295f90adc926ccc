"""What the exact training data says is likely to go badly, before anything is spent.

It may warn or refuse, and speaks to the owner only. Nothing here changes a plan, or is stored.
"""

import collections
import dataclasses
import logging
import math
from collections.abc import Iterator

import numpy as np

from tfdpsc.components.run import Run
from tfdpsc.data import cells, noisy_schema, splits
from tfdpsc.data.cells import CellArray
from tfdpsc.data.schema import Column, Schema
from tfdpsc.data.tables.table import listed
from tfdpsc.errors import InputError, UnmetError, reraise_shortage
from tfdpsc.privacy.events import Gaussian
from tfdpsc.privacy.histograms import frequent_threshold, prefix_sum_stddev
from tfdpsc.privacy.randomness import Randomness
from tfdpsc.selection import noisy_counts, rate_tests
from tfdpsc.selection.settings import Target

_LOG = logging.getLogger(__name__)
# The noise on a class's count is about a sixth of the count that it must pass.
_SAFELY_FOUND = 1.4
# Discovery with this many times the noise that it wants misses a category of a fifth of the rows.
_STARVED = 10.0
_NEARLY_ALL = 0.95
_FEWEST_ROWS_TO_JUDGE, _FEWEST_BLANKS = 50, 20
_WIDEST_COVERAGE_ERROR = 0.15
_RUNNING_NUMBER = "looks like an identifier"
_ALL_DIFFERENT = "has another value in nearly every row"


def schemas(run: Run) -> tuple[Schema, Schema]:
    """Returns the declared schema, and the released one or, until that is paid for, the exact."""
    if run.schema.is_done:
        return run.examples.declared(), run.schema.schema
    return run.examples.declared(run.fixed_classes), run.examples.exact_schema(run.fixed_classes)


def warnings(run: Run) -> Iterator[str]:
    """Shows the classes and the inputs, and yields what may make the model useless, with its cure.

    Raises:
        InputError: Nothing can be learned at all.
    """
    (declared, schema), train = schemas(run), run.examples.split("train")
    types = collections.defaultdict(list)
    for column in schema.columns:
        types[column.type].append(column.name)
    inputs = [*(f"{kind} {listed(names)}" for kind, names in types.items()), *schema.arrays]
    shape = f"{schema.kind}s of shape {schema.input_shape}"
    _LOG.info("Classes: %s", listed(schema.classes))
    _LOG.info("Inputs: %s", "; ".join(map(str, inputs)) or shape)
    # One row of each person, as discovery takes. The seed only makes a message repeat.
    rows = splits.one_row_per_unit(train, Randomness("foresight"))
    labels = collections.Counter(np.asarray(train.labels)[rows])
    event = run.budget.budget.discovery
    if event is not None and event.noise_multiplier and not run.schema.is_done:
        # Gaussian releases compose by adding 1/σ², and calibration's has the whole budget.
        share = (run.budget.budget.calibration.noise_multiplier / event.noise_multiplier) ** 2
        _LOG.info("Discovery: %.1f%% of the budget", 100 * share)
        if not declared.classes:
            yield from _undiscovered_classes(run, event, labels)
        if isinstance(train.x, dict) and not all(c.is_complete for c in declared.columns):
            yield from _undiscovered_columns(run, event, train.x, rows)
    yield from _unlearned_classes(run, schema, labels)
    if isinstance(train.x, dict):
        yield from _useless_columns(run, schema, train.x)
        yield from _telltale_blanks(train.x, schema.label_indices(np.asarray(train.labels)))
    elif all(np.array_equal(row, train.x[0]) for row in train.x):
        raise InputError("Nothing can be learned: all the inputs are equal. Check --data.")


def _undiscovered_classes(
    run: Run, event: Gaussian, labels: collections.Counter[str]
) -> Iterator[str]:
    declared, schema = schemas(run)
    needed = noisy_schema.records_to_find_a_class(declared, event)
    # Discovery counts each spelling on its own.
    best = {cells.label_key(label): count for label, count in reversed(labels.most_common())}
    counts = {name: best.get(cells.label_key(name), 0) for name in schema.classes}
    rare = {name: count for name, count in counts.items() if count < _SAFELY_FOUND * needed}
    text = (
        f"to be found privately, {_too_few(run, rare, _SAFELY_FOUND * needed)}. Name all the "
        "classes with --classes, which takes the names as public"
    )
    if sum(count >= needed for count in counts.values()) < 2:
        raise InputError(f"Fewer than two classes are common enough: {text}, or check --label.")
    # The highest index brings all those below it.
    if rare and (schema.classes[-1] in rare or not declared.indexed_labels):
        yield f"A class may be left out of the model: {text}."


def _undiscovered_columns(
    run: Run, event: Gaussian, table: dict[str, CellArray], rows: np.ndarray
) -> Iterator[str]:
    declared, schema = schemas(run)
    pairs = zip(schema.columns, declared.columns, strict=True)
    found = [column for column, given in pairs if not given.is_complete]
    needed = _SAFELY_FOUND * noisy_schema.records_to_find_text(declared, event)
    texts = [column.name for column in found if column.type == "text"]
    if rare := [name for name in texts if table[name][rows].is_prose().sum() < needed]:
        yield (
            f"Discovery may take text for a category, which would teach nothing: {listed(rare)}. "
            "Name such columns in --text_columns, which is free."
        )
    with_classes = dataclasses.replace(declared, classes=schema.classes)  # They have a warning.
    wanted = noisy_schema.wanted_noise_multiplier(with_classes, run.examples.nominal_size("train"))
    if event.noise_multiplier > _STARVED * wanted:
        yield (
            "Discovery will miss many of the columns' ranges and categories. Declare them with "
            "--schema, which is free: `tfdpsc schema` drafts the file."
        )
    encoded = [column for column in found if column.type != "text"]
    if encoded and run.budget["family"] == "imported":
        # The model fits the exact schema. Does it fit one that is encoded one feature wider?
        columns = tuple(_wider(c) if c is encoded[0] else c for c in schema.columns)
        try:
            run.source.build(dataclasses.replace(schema, columns=columns))
        except InputError as error:
            reraise_shortage(error)
            yield (
                "The model takes a fixed number of encoded features, but that number is found with "
                "noise and will match only by luck, after discovery is paid for. Leave the Input "
                "layer out of the model, or declare every column with --schema."
            )


def _wider(column: Column) -> Column:
    knots = column.knots and tuple(map(float, range(len(column.knots) + 1)))
    return dataclasses.replace(column, knots=knots, buckets=column.buckets + 1, means=None)


def _unlearned_classes(run: Run, schema: Schema, labels: collections.Counter[str]) -> Iterator[str]:
    totals = collections.Counter(schema.label_indices(list(labels.elements())).tolist())
    counts = {name: totals[index] for index, name in enumerate(schema.classes)}
    second, largest = sorted(counts.values())[-2:]
    if not second:
        raise InputError(
            "Nothing can be learned from a training split with fewer than two classes. Check "
            "--label and --classes."
        )
    # The noise on a count, if one model's whole budget went into it.
    noise = run.budget.budget.calibration.noise_multiplier * math.sqrt(run.budget.budget.members)
    # To tell a class's mean from noise takes more records the more inputs there are. The factor
    # puts the line where accuracy on the digits falls from 0.8 to 0.7.
    width = len(schema.columns) or math.prod(schema.input_shape)
    needed = 1.5 * noise * (10 if schema.has_text else min(max(math.sqrt(width), 4), 10))
    small = {name: count for name, count in counts.items() if 0 < count < needed}
    text = f"to be learned, {_too_few(run, small, needed)}. Raise --epsilon, or get more data"
    if largest < noise:
        raise InputError(f"The noise would drown all the data: {text}.")
    if second < needed:
        yield f"The data is too small for its ε: {text}."
    elif small:
        yield f"A class may never be answered: {text}, or merge rare classes."


def _too_few(run: Run, counts: dict[str, int], needed: float) -> str:
    units = "records" if run.examples["unit"] == "record" else "people"
    fewer = listed(f"{name} ({count:,})" for name, count in counts.items())
    return f"a class needs about {needed:,.0f} training {units}, and these have fewer: {fewer}"


def _useless_columns(run: Run, schema: Schema, table: dict[str, CellArray]) -> Iterator[str]:
    flaws = {column.name: _flaw(run, column, table[column.name]) for column in schema.columns}
    found = listed(f"{name} {flaw}" for name, flaw in flaws.items() if flaw)
    if _ALL_DIFFERENT in flaws.values():
        found += ". Name a column of short texts in --text_columns"
    # A running number may be a time, which can teach.
    if all(flaws.values()) and _RUNNING_NUMBER not in flaws.values():
        raise InputError(f"Nothing can be learned from any input column: {found}. Check --data.")
    if found:
        yield (
            f"Some columns can teach nothing, and add noise: {found}. Leave them out with "
            "--drop_columns. If one names each row's person, give it as --group_column instead."
        )


def _flaw(run: Run, column: Column, values: CellArray) -> str | None:
    if column.type == "number" and len(set(np.nan_to_num(values[:100].numbers()) % 1)) > 2:
        return None  # Measurements have none of these, and would be slow to count.
    keys = values.keys()
    variety, filled = len(set(keys) - {""}), np.sum(keys != "")
    if not filled:
        return "is empty in the labelled rows"
    if variety == 1 and filled == len(keys):
        return "has one value"
    if variety < max(_NEARLY_ALL * filled, _FEWEST_ROWS_TO_JUDGE):
        return None
    if column.type == "category" and run.budget["family"] != "imported":  # That may read the text.
        return _ALL_DIFFERENT
    numbers = values.numbers()[np.isfinite(values.numbers())]
    is_whole = column.type == "number" and len(numbers) and not (numbers % 1).any()
    return _RUNNING_NUMBER if is_whole and np.ptp(numbers) < 3 * run.examples["num_units"] else None


def _telltale_blanks(table: dict[str, CellArray], classes: np.ndarray) -> Iterator[str]:
    """Finds a column that is filled in for some classes, and blank for all the others."""
    for name, values in table.items():
        is_blank = values.is_missing()
        blank, filled = (np.bincount(classes + 1, rows)[1:] for rows in (is_blank, ~is_blank))
        fewer = min(blank.sum(), filled.sum())
        if fewer >= _FEWEST_BLANKS and np.minimum(blank, filled).sum() < fewer / 10:
            yield (
                f"The blanks of {name!r} alone give the label. If it is filled in only once the "
                "outcome is known, the model will fail in use: name it in --drop_columns."
            )


def likely_schema(run: Run) -> Schema:
    """Returns the exact schema, less the stray values that discovery has no chance to find."""
    examples, budget, target = run.examples, run.budget.budget, run.settings.target
    schema, declared, event = examples.exact_schema(), examples.declared(), budget.discovery
    if event is None:
        return schema
    least, train = frequent_threshold(event.noise_multiplier, event.delta), examples.split("train")
    classes, columns = schema.classes, list(schema.columns)
    if not (declared.classes or declared.indexed_labels) and train.labels is not None:
        counts = collections.Counter(schema.label_indices(train.labels).tolist())
        named = {t.rpartition(":")[0] for t in target.target_class_risk + target.target_precision}
        common = [name for i, name in enumerate(classes) if counts[i] >= least or name in named]
        classes = tuple(common) if len(common) > 1 else classes
    for index, (column, given) in enumerate(zip(columns, declared.columns, strict=True)):
        if column.categories and given.categories is None and isinstance(train.x, dict):
            counts = collections.Counter(train.x[column.name].keys())
            common = [name for name in column.categories if counts[cells.key_of(name)] >= least]
            columns[index] = dataclasses.replace(column, categories=tuple(common), means=None)
    return dataclasses.replace(schema, classes=classes, columns=tuple(columns))


def target_warnings(target: Target, rows: float, noise_multiplier: float) -> Iterator[str]:
    """Warns of a target for which so many calibration records, with this noise, are few."""
    cure = "Raise --calibration_fraction, or give --calibration_data."
    try:
        rate_tests.require_enough_rows(target, rows / 2, noise_multiplier)
    except UnmetError:
        yield (
            f"About {rows:,.0f} calibration records can certify this target only for a model that "
            f"makes almost no errors. {cure}"
        )
    if target.coverage is not None and target.coverage < 1:
        noise = prefix_sum_stddev(noisy_counts.GRID_SIZE, noise_multiplier)[-1] / rows
        error = 2 * math.sqrt(noise**2 + target.coverage * (1 - target.coverage) / rows)
        if error > _WIDEST_COVERAGE_ERROR:
            yield (
                f"With about {rows:,.0f} calibration records, the coverage may miss its target by "
                f"{min(error, 1):.0%} of the inputs. {cure}"
            )
