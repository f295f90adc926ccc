"""What the exact training data says is likely to go badly, before anything is spent.

It may warn or refuse, and speaks to the owner only. Nothing here changes a plan, or is stored.
"""

import collections
import dataclasses
import logging
import math
from collections.abc import Iterable, Iterator

import numpy as np

from tfdpsc.components.artifacts import Examples
from tfdpsc.components.inputs import ModelSource
from tfdpsc.components.run import Run
from tfdpsc.data import cells, noisy_schema, splits
from tfdpsc.data.cells import CellArray
from tfdpsc.data.records import Records
from tfdpsc.data.schema import Column, Schema
from tfdpsc.errors import InputError, UnmetError, reraise_shortage
from tfdpsc.privacy.budget import Budget
from tfdpsc.privacy.histograms import frequent_threshold, prefix_sum_stddev
from tfdpsc.privacy.randomness import Randomness
from tfdpsc.selection import noisy_counts, threshold
from tfdpsc.selection.settings import Target

_LOG = logging.getLogger(__name__)
# The noise on a class's count is about a sixth of the count that it must pass.
_SAFELY_FOUND = 1.4
# Discovery with this many times the noise that it wants misses a category of a fifth of the rows.
_STARVED = 10.0
_NEARLY_ALL = 0.95
_FEWEST_ROWS_TO_JUDGE, _FEWEST_BLANKS = 50, 20
_WIDEST_COVERAGE_ERROR = 0.15
_MOST_NAMES = 12
_RUNNING_NUMBER = "looks like an identifier"
_ALL_DIFFERENT = "has another value in nearly every row"
_IF_TEXT = " Name a column of short texts in --text_columns."


@dataclasses.dataclass(frozen=True)
class Feasibility:
    """The prospects of a training that is about to be paid for.

    Attributes:
        declared: What is public.
        schema: The released schema or, while `discovers`, the exact one.
        discovers: Whether schema discovery is still to be paid for.
        family: A built-in model's name, `backbone` or `imported`.
    """

    examples: Examples
    declared: Schema
    schema: Schema
    discovers: bool
    budget: Budget
    family: str
    model: ModelSource

    @classmethod
    def of(cls, run: Run) -> "Feasibility":
        examples, discovers = run.examples, not run.schema.is_done
        classes = run.description.classes if discovers and run.names else None  # A model's own.
        schema = examples.exact_schema(classes) if discovers else run.schema.schema
        budget, family = run.budget.budget, run.budget["family"]
        return cls(
            examples, examples.declared(classes), schema, discovers, budget, family, run.source
        )

    def _overview(self) -> list[str]:
        """Returns lines that show the classes, the inputs and what discovery costs."""
        schema = self.schema
        inputs = ", ".join(map(str, schema.arrays))
        inputs = inputs or f"{schema.kind}s of shape {schema.input_shape}"
        if schema.columns:
            kinds = collections.defaultdict(list)
            for column in schema.columns:
                kinds[column.type].append(column.name)
            inputs = "; ".join(f"{kind} {_listed(names)}" for kind, names in kinds.items())
        lines = [f"Classes: {_listed(schema.classes)}", f"Inputs: {inputs}"]
        if self._has_noisy_discovery:
            lines.append(f"Discovery: {self._discovery_share:.1%} of the budget")
        return lines

    def warnings(self) -> list[str]:
        """Returns what is likely to make the model useless, each with its cure.

        Raises:
            InputError: Nothing can be learned at all.
        """
        for line in self._overview():
            _LOG.info("%s", line)
        train = self.examples.split("train")
        labels = collections.Counter(_label_of_each_unit(train))
        return [
            *self._undiscovered_classes(labels),
            *self._unlearned_classes(labels),
            *self._useless_inputs(train),
            *self._telltale_blanks(train),
            *self._undiscovered_text(train),
            *self._starved_discovery(),
            *self._fixed_width(),
        ]

    @property
    def _has_noisy_discovery(self) -> bool:
        event = self.budget.discovery
        return self.discovers and event is not None and event.noise_multiplier > 0

    @property
    def _discovery_share(self) -> float:
        """Gaussian releases compose by adding 1/σ², and calibration's has the whole budget."""
        assert self.budget.discovery is not None
        whole = self.budget.calibration.noise_multiplier
        return (whole / self.budget.discovery.noise_multiplier) ** 2

    def _undiscovered_classes(self, labels: collections.Counter[str]) -> Iterator[str]:
        if not self._has_noisy_discovery or self.declared.classes:
            return
        assert self.budget.discovery is not None
        needed = noisy_schema.records_to_find_a_class(self.declared, self.budget.discovery)
        # Discovery counts each spelling on its own.
        best = {cells.label_key(label): count for label, count in reversed(labels.most_common())}
        counts = {name: best.get(cells.label_key(name), 0) for name in self.schema.classes}
        rare = {name: count for name, count in counts.items() if count < _SAFELY_FOUND * needed}
        is_hopeless = sum(count >= needed for count in counts.values()) < 2
        if self.declared.indexed_labels and not is_hopeless and self.schema.classes[-1] not in rare:
            return  # The highest index brings all those below it.
        text = (
            f"a class needs about {math.ceil(_SAFELY_FOUND * needed):,} training {self._units} to "
            f"be found privately, and these have fewer: {_counted(rare)}. Name all the classes "
            "with --classes (or classes= in Python), which takes the names as public"
        )
        if is_hopeless:
            check = ", or check --label" if len(counts) > _MOST_NAMES else ""
            raise InputError(f"Fewer than two classes are common enough: {text}{check}.")
        if rare:
            yield f"A class may be left out of the model: {text}."

    def _unlearned_classes(self, labels: collections.Counter[str]) -> Iterator[str]:
        counts = dict.fromkeys(self.schema.classes, 0)
        for label, index in zip(labels, self.schema.label_indices(list(labels)), strict=True):
            if index >= 0:
                counts[self.schema.classes[index]] += labels[label]
        second, largest = sorted(counts.values())[-2:]
        if not second:
            raise InputError(
                f"Nothing can be learned from training {self._units} of fewer than two classes: "
                f"{_counted(counts)}. Check --label and --classes."
            )
        # The noise on a count, if one model's whole budget went into it.
        noise = self.budget.calibration.noise_multiplier * math.sqrt(self.budget.members)
        # To tell a class's mean from noise takes more records the more inputs there are. The factor
        # puts the line where accuracy on the digits falls from 0.8 to 0.7.
        width = len(self.schema.columns) or math.prod(self.schema.input_shape)
        needed = 1.5 * noise * (10 if self.schema.has_text else min(max(math.sqrt(width), 4), 10))
        small = {name: count for name, count in counts.items() if 0 < count < needed}
        text = (
            f"at this ε a class needs about {math.ceil(needed):,} training {self._units} to be "
            f"learned, and these have fewer: {_counted(small)}. Raise --epsilon, or get more data"
        )
        if largest < noise:
            raise InputError(f"The noise would drown all the data: {text}.")
        if second < needed:
            yield f"The data is too small for its ε: {text}."
        elif small:
            yield f"A class may never be answered: {text}, or merge rare classes."

    def _useless_inputs(self, train: Records) -> Iterator[str]:
        if not isinstance(train.x, dict):
            if all(np.array_equal(row, train.x[0]) for row in train.x):
                raise InputError("Nothing can be learned: all the inputs are equal. Check --data.")
            return
        flaws = {c.name: self._flaw(c, train.x[c.name]) for c in self.schema.columns}
        found = _listed(f"{name} {flaw}" for name, flaw in flaws.items() if flaw)
        # A running number may be a time, which can teach.
        if all(flaws.values()) and _RUNNING_NUMBER not in flaws.values():
            raise InputError(
                f"Nothing can be learned from any input column: {found}. Check --data, "
                "--drop_columns and the columns' types."
                f"{_IF_TEXT if _ALL_DIFFERENT in flaws.values() else ''}"
            )
        if found:
            yield (
                f"Some columns can teach nothing, and add noise: {found}. Leave them out with "
                "--drop_columns. If one names each row's person, give it as --group_column instead."
                f"{_IF_TEXT if _ALL_DIFFERENT in flaws.values() else ''}"
            )

    def _flaw(self, column: Column, values: CellArray) -> str | None:
        keys = values.keys()
        counts = collections.Counter(keys[keys != ""])
        if not counts:
            return "is empty in the labelled rows"
        if len(counts) == 1 and counts.total() == len(keys):
            return "has one value"
        if len(counts) < max(_NEARLY_ALL * counts.total(), _FEWEST_ROWS_TO_JUDGE):
            return None
        if column.type == "category" and self.family != "imported":  # That may read the text.
            return _ALL_DIFFERENT
        if column.type == "number":
            numbers = values.numbers()
            numbers = numbers[np.isfinite(numbers)]
            is_dense = len(numbers) and np.ptp(numbers) < 3 * self.examples["num_units"]
            if is_dense and np.all(numbers % 1 == 0):
                return _RUNNING_NUMBER
        return None

    def _telltale_blanks(self, train: Records) -> Iterator[str]:
        """Finds a column that is filled in for some classes, and blank for all the others."""
        assert train.labels is not None
        classes = self.schema.label_indices(train.labels) + 1
        for name, values in train.x.items() if isinstance(train.x, dict) else ():
            is_blank = values.is_missing()
            blank, filled = (np.bincount(classes, rows)[1:] for rows in (is_blank, ~is_blank))
            fewer = min(blank.sum(), filled.sum())
            if fewer >= _FEWEST_BLANKS and np.minimum(blank, filled).sum() < fewer / 10:
                yield (
                    f"The blanks of {name!r} alone give the label. If it is filled in only once "
                    "the outcome is known, the model will pass its test and fail in use: name it "
                    "in --drop_columns."
                )

    def _undiscovered_text(self, train: Records) -> Iterator[str]:
        pairs = zip(self.schema.columns, self.declared.columns, strict=True)
        names = [found.name for found, given in pairs if found.type == "text" != given.type]
        if not (names and self._has_noisy_discovery):
            return
        assert self.budget.discovery is not None and isinstance(train.x, dict)
        needed = noisy_schema.records_to_find_text(self.declared, self.budget.discovery)
        rows = splits.one_row_per_unit(train, Randomness("foresight"))
        counts = {name: train.x[name][rows].is_prose().sum() for name in names}
        if rare := [name for name in names if counts[name] < _SAFELY_FOUND * needed]:
            yield (
                f"Discovery may take text for a category, which would teach nothing: "
                f"{_listed(rare)}. Name such columns in --text_columns, which is free."
            )

    def _starved_discovery(self) -> Iterator[str]:
        if not self._has_noisy_discovery or all(c.is_complete for c in self.declared.columns):
            return
        assert self.budget.discovery is not None
        # The classes have a warning of their own.
        declared = dataclasses.replace(self.declared, classes=self.schema.classes)
        wanted = noisy_schema.wanted_noise_multiplier(declared, self.examples.nominal_size("train"))
        if self.budget.discovery.noise_multiplier > _STARVED * wanted:
            yield (
                f"Discovery takes {self._discovery_share:.0%} of the budget, and will still miss "
                "many of the columns' ranges and categories. Declare them with --schema, which is "
                "free: `tfdpsc schema` drafts the file."
            )

    def _fixed_width(self) -> Iterator[str]:
        """The model fits the exact schema. Tries it on one that is encoded one feature wider."""
        pairs = zip(self.schema.columns, self.declared.columns, strict=True)
        open_columns = [c.name for c, given in pairs if not given.is_complete and c.type != "text"]
        if not (self._has_noisy_discovery and open_columns and self.family == "imported"):
            return
        columns = [_wider(c) if c.name == open_columns[0] else c for c in self.schema.columns]
        try:
            self.model.build(dataclasses.replace(self.schema, columns=tuple(columns)))
        except InputError as error:
            reraise_shortage(error)
            yield (
                "The model takes a fixed number of encoded features, but that number is found with "
                "noise and will match only by luck, after discovery is paid for. Leave the Input "
                "layer out of the model, or declare every column with --schema."
            )

    @property
    def _units(self) -> str:
        return "records" if self.examples["unit"] == "record" else "people"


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
        named = {
            own.rpartition(":")[0] for own in target.target_class_risk + target.target_precision
        }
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
        threshold.require_enough_rows(target, rows / 2, noise_multiplier)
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


def _label_of_each_unit(train: Records) -> np.ndarray:
    """Takes one row of each person, as discovery does. The seed only makes a message repeat."""
    assert train.labels is not None
    labels = train.labels[splits.one_row_per_unit(train, Randomness("foresight"))]
    return labels[labels != ""]


def _wider(column: Column) -> Column:
    same = (column.name, column.tensor_name, column.type)
    if column.knots is None:
        return Column(*same, categories=column.categories, buckets=column.buckets + 1)
    return Column(*same, knots=tuple(map(float, range(len(column.knots) + 1))))


def _counted(counts: dict[str, int]) -> str:
    return _listed(f"{name} ({count:,})" for name, count in counts.items())


def _listed(names: Iterable[str]) -> str:
    shown = list(names)
    more = f" and {len(shown) - _MOST_NAMES:,} more" if len(shown) > _MOST_NAMES else ""
    return ", ".join(shown[:_MOST_NAMES]) + more
