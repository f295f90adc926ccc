"""Turns arrays of labels and of people into text, and checks labels against the classes."""

import collections
import logging
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tfdpsc.data import cells, limits
from tfdpsc.data.cells import CellArray
from tfdpsc.data.schema import class_indices
from tfdpsc.errors import InputError

_LOG = logging.getLogger(__name__)


def label_vector(y: Any, where: str) -> np.ndarray:
    """Returns one label per record, from a vector, a column or one-hot rows."""
    try:
        y = np.asarray(y)
    except ValueError as error:
        raise InputError(f"The labels of {where} differ in shape. Give one each.") from error
    if y.ndim == 2 and y.shape[1] == 1:
        return y[:, 0]
    if y.ndim == 2 and y.dtype.kind in "biuf":
        wrong = ~(((y == 0) | (y == 1)).all(axis=1) & (y.sum(axis=1) == 1))
        if wrong.any():
            raise InputError(
                f"The labels of {where} have shape {y.shape}, but row {wrong.argmax()} is not "
                "one-hot. Give exactly one class per record."
            )
        return y.argmax(axis=1)
    if y.ndim != 1:
        raise InputError(f"The labels of {where} have shape {y.shape}. Give one label per record.")
    return y


def one_hot_classes(y: Any) -> tuple[str, ...] | None:
    """Returns the classes that the width of one-hot labels makes public."""
    shape = np.shape(y)
    return tuple(map(str, range(shape[1]))) if len(shape) == 2 and shape[1] > 1 else None


def label_texts(y: np.ndarray, names: Sequence[str] | None, where: str) -> np.ndarray:
    """Writes a label vector as text. With `names`, numeric labels are indices into them."""
    are_names = y.dtype == bool and {name.lower() for name in names or ()} == {"false", "true"}
    if names is None or are_names or y.dtype.kind not in "biuf":
        return spelled_labels(cells.texts_of(y), names, where)
    wrong = ~np.isin(y, np.arange(len(names)))
    if wrong.any():
        raise InputError(
            f"Record {wrong.argmax()} of {where} has label {y[wrong.argmax()]}, but there are "
            f"{len(names)} classes. Labels must run from 0 to {len(names) - 1}."
        )
    return np.array(names, dtype=object)[y.astype(np.int64)]


def spelled_labels(texts: Iterable[str], classes: Sequence[str] | None, where: str) -> np.ndarray:
    """Tidies labels, and warns where that makes one class of 250 and 250.0.

    A declared class keeps its name, even one like "NA" that means missing.
    """
    known, column = set(classes or ()), CellArray.of(texts)
    spellings = collections.defaultdict(list)

    def spelled(text: str) -> str:
        label = text if text in known else cells.label_of(text)
        if label.lstrip("+-").isdecimal() and not text.endswith("."):
            spellings[label].append(text)
        return label

    labels = column.each(spelled)
    if merged := sorted(sorted(texts) for texts in spellings.values() if len(texts) > 1):
        _LOG.warning(
            "%s: labels of equal value are one class: %s. If they are different codes, list each "
            "in --classes.",
            *(where, "; ".join(" = ".join(texts) for texts in merged[:5])),
        )
    return labels


def names_for_indices(classes: Sequence[str] | None) -> Sequence[str] | None:
    """Returns `classes` if numeric labels can only be indices into them, not their names."""
    if not classes or all(np.isfinite(cells.number_of(name)) for name in classes):
        return None
    return classes


def people_of(groups: Any, where: str) -> np.ndarray:
    """Writes people's identifiers as text, so that one person spelled two ways stays one."""
    groups = np.asarray(groups)
    if groups.ndim != 1:
        raise InputError(f"The groups of {where} have shape {groups.shape}. Give one per record.")
    people = cells.each(cells.key_of, cells.texts_of(groups))
    if (people == "").any():
        raise InputError(
            f"Record {(people == '').argmax()} of {where} has no group. Name every row's person."
        )
    return people


def check_labels(
    labels: np.ndarray, classes: Sequence[str] | None, where: str, least: int = 2
) -> None:
    """Refuses labels that cannot train a classifier, and warns of those that will be ignored.

    The messages are for the data's owner, and change nothing that is shipped.
    """
    if not classes:
        present = {cells.label_key(label) for label in set(labels)} - {""}
        unused = labels == ""
    else:
        indices = class_indices(classes, labels)
        present = {classes[index] for index in set(indices.tolist()) - {-1}}
        unused = indices < 0
    strangers = sorted(set(labels[unused]) - {""})[:5]
    if len(present) < least and strangers:
        raise InputError(
            f"{where} has labels such as {strangers}, which are not among the classes "
            f"{list(classes or ())[:20]}. Correct --classes or --label."
        )
    if len(present) < least:
        has = f"only one class, {present.pop()!r}" if present else "no labels"
        raise InputError(f"{where} has {has}. A classifier needs two or more: check the labels.")
    if not classes and len(present) > max(100, len(labels) / 2):
        raise InputError(
            f"{where} has {len(present):,} different labels in {len(labels):,} records. Check that "
            "the labels are classes, not measurements or identifiers."
        )
    if len(present) > limits.MOST_CLASSES:
        raise InputError(
            f"{where} has {len(present):,} different labels, and the limit is "
            f"{limits.MOST_CLASSES:,}. Merge some of the classes."
        )
    if unused.any():
        _LOG.warning(
            "%s: %d records have no label or one outside the classes%s, and teach the model "
            "nothing.",
            *(where, unused.sum(), f" (such as {strangers[0]!r})" if strangers else ""),
        )
