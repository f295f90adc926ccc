"""The subgroups of `--certify_by`. Their names are shipped, so none is read from the records."""

import dataclasses
import itertools
import math
from collections.abc import Sequence

import numpy as np

from tfdpsc.data import cells
from tfdpsc.data.cells import CellArray
from tfdpsc.data.records import Records
from tfdpsc.data.schema import Schema
from tfdpsc.data.spelling import Conventions, Spelling
from tfdpsc.errors import InputError

OTHER = "other"


@dataclasses.dataclass(frozen=True)
class Subgroups:
    """A division of the records by one column. The last subgroup, `other`, takes all the rest.

    Attributes:
        values: Each is a subgroup. They match cells whatever their case, as categories do.
        cuts: In their place, the rising numbers that divide a number column.
    """

    column: str
    values: Sequence[str] = ()
    cuts: Sequence[float] = ()

    @classmethod
    def parse(cls, text: str, schema: Schema) -> "Subgroups":
        """Reads `sex`, `sex:F,M` or `age@40,60`. A bare column takes the schema's categories."""
        if schema.kind != "table":
            raise InputError("certify_by names a column, and this data is no table. Leave it out.")
        inputs = {column.name: column for column in schema.columns}
        # A column's name may hold a colon itself.
        ends = [end for end, letter in enumerate(text + ":") if letter in ":@"]
        known = [end for end in ends if text[:end] in (*inputs, *schema.file_columns)]
        end = known[-1] if known else ends[0]
        name, mark, listed = text[:end], text[end : end + 1], text[end + 1 :].split(",")
        if schema.file_columns and not known and not mark:
            raise InputError(
                f"certify_by names the column {name!r}, and the data has only "
                f"{', '.join(schema.file_columns)}."
            )
        if mark == "@":
            cuts = tuple(cells.number_of(cut.strip()) for cut in listed)
            if not all(a < b for a, b in itertools.pairwise((-math.inf, *cuts, math.inf))):
                raise InputError(f"certify_by needs rising numbers after the @, but is {text!r}.")
            return cls(name, cuts=cuts)
        if not mark:
            listed = list(inputs[name].categories or ()) if name in inputs else []
        values = {cells.key_of(value): value.strip() for value in listed if value.strip() != OTHER}
        values.pop("", None)
        if not values:
            raise InputError(
                f"The subgroups' names go into the shareable report, and the model knows no "
                f"categories of {name!r}. List them, as in --certify_by={name}:A,B, or cut a "
                f"number, as in --certify_by={name}@40,60. That takes them as public."
            )
        return cls(name, tuple(values.values()))

    @property
    def names(self) -> list[str]:
        """The subgroups' names, by index."""
        if not self.cuts:
            return [*self.values, OTHER]
        cuts = [f"{cut:.12g}" for cut in self.cuts]
        middle = [f"{low} to under {high}" for low, high in itertools.pairwise(cuts)]
        return [f"under {cuts[0]}", *middle, f"{cuts[-1]} or more", OTHER]

    def indices(self, records: Records, schema: Schema) -> np.ndarray:
        """Returns each row's subgroup, which depends on that row alone."""
        texts, other = CellArray.of(records.column(self.column)), len(self.names) - 1
        if self.cuts:
            if self.column not in {c.name for c in schema.columns if c.type == "number"}:
                # A dropped column or a category is stored as it was written.
                conventions = Conventions(remembered=schema.spelling or Spelling())
                texts = conventions.plain(texts, lambda row: f"In the column {self.column!r}")
            numbers = schema.spelling.numbers(texts) if schema.spelling else texts.numbers()
            return np.where(np.isnan(numbers), other, np.searchsorted(self.cuts, numbers, "right"))
        index = {cells.key_of(value): i for i, value in enumerate(self.values)}
        return texts.each(lambda cell: index.get(cells.key_of(cell), other), np.int64)
