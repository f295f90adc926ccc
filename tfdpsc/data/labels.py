"""Turns arrays of labels and of people into text, and checks labels against the classes."""

import collections
import contextlib
import logging
import re
from collections.abc import Iterable, Sequence
from itertools import compress
from typing import Any

import numpy as np

from tfdpsc.data import cells, limits
from tfdpsc.data.cells import CellArray
from tfdpsc.data.schema import class_indices
from tfdpsc.errors import InputError

_LOG = logging.getLogger(__name__)
ONE_LABEL = "tfdpsc does not do multi-label classification: it predicts one class for each record."
_NO_REGRESSION = "tfdpsc does not do regression: it predicts classes."
_ITEM = r"""(?:'([^']*)'|"([^"]*)"|(-?[\d.]+))"""
_MOST_NUMBERED_CLASSES = 20


def label_vector(y: Any, where: str) -> np.ndarray:
    """Returns one label per record, from a vector, a column or one-hot rows."""
    if y is None:
        raise InputError(f"{where} has no labels. Add one for each record.")
    with contextlib.suppress(ValueError):  # The labels differ in shape.
        y = np.asarray(y)
        if y.ndim == 1 or y.shape[1:] == (1,):
            return y.reshape(len(y))
        is_binary = y.ndim == 2 and y.dtype.kind in "biuf" and ((y == 0) | (y == 1)).all()
        if is_binary and (y.sum(axis=1) == 1).all():
            return y.argmax(axis=1)
    raise InputError(
        f"The labels of {where} are no vector, column or one-hot rows. {ONE_LABEL} Give exactly "
        "one, or train a model for each column."
    )


def one_hot_classes(y: Any) -> tuple[str, ...] | None:
    """Returns the classes that the width of one-hot labels makes public."""
    shape = np.shape(y)
    return tuple(map(str, range(shape[1]))) if len(shape) == 2 and shape[1] > 1 else None


def label_texts(y: np.ndarray, names: Sequence[str] | None, where: str) -> np.ndarray:
    """Writes a label vector as text. With `names`, numeric labels are indices into them."""
    are_names = y.dtype == bool and {name.lower() for name in names or ()} == {"false", "true"}
    if names is None or are_names or y.dtype.kind not in "biuf":
        return spelled_labels(cells.texts_of(y), names, where)
    if (wrong := y[~np.isin(y, np.arange(len(names)))]).size:
        raise InputError(
            f"{where} has the label {wrong[0]}, but there are {len(names)} classes. Labels must "
            f"run from 0 to {len(names) - 1}."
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
        key = label if text in known else cells.label_key(label)
        if np.isfinite(cells.number_of(key)) and text[-1] != ".":
            spellings[key].append(text)
        return label

    labels = column.each(spelled)
    if merged := sorted(sorted(texts) for texts in spellings.values() if len(texts) > 1):
        _LOG.warning(
            "%s: labels of equal value are one class: %s. If they are different codes, list each "
            "in --classes.",
            *(where, "; ".join(" = ".join(texts) for texts in merged[:5])),
        )
    return labels


def unlisted(labels: np.ndarray, classes: Sequence[str]) -> np.ndarray:
    """Reads a list of one label as that label, and [] as none, unless classes are named so."""

    def label_in(text: str) -> str:
        match = re.fullmatch(rf"\[ ?{_ITEM}? ?\]", text)
        return cells.label_of("".join(match.groups(""))) if match else text

    return labels if any(name[0] == "[" for name in classes) else cells.each(label_in, labels)


def check_task(labels: np.ndarray, classes: Sequence[str], where: str) -> None:
    """Refuses several labels for a record, and a measurement, unless they are declared classes."""
    counts = collections.Counter(labels[labels != ""])
    others = list(compress(counts, class_indices(classes, list(counts)) < 0))
    declare = "If each value is a class of its own, list them all in --classes or a schema."
    if several := _combinations(others, counts):
        raise InputError(
            f"{where} has labels such as {several[0][:60]!r}, which name several classes. "
            f"{ONE_LABEL} Keep one for each record, or train a yes-or-no model for each. {declare}"
        )
    values = np.unique([cells.number_of(label.lstrip("$€£").replace(",", ".")) for label in others])
    values = values[np.isfinite(values)]
    if classes or len(values) <= max(_MOST_NUMBERED_CLASSES, 0.9 * len(others)):
        return
    # Classes are numbered from about 0 with few gaps, or are a few codes that lie far apart.
    is_dense, is_whole = np.median(np.diff(values)) == 1, not (values % 1).any()
    if not (is_whole and (abs(values[0]) <= 1 if is_dense else len(values) <= 100)):
        raise InputError(
            f"{where} has {len(values):,} different labels from {values[0]:g} to {values[-1]:g}, "
            f"which look like a measurement. {_NO_REGRESSION} Cut it into ranges that you choose "
            f"without the data, such as low and high. {declare}"
        )


def _combinations(labels: Sequence[str], counts: collections.Counter[str]) -> list[str]:
    """Returns the labels that are lists, or that join others, as 428;250 does."""
    has_intervals = any(label[0] == "(" or label[-1] == ")" for label in counts)
    lists = [label for label in labels if re.search(rf"\[ ?{_ITEM}(?:, ?| ){_ITEM}", label)]
    if lists and not has_intervals:
        return lists
    labels = [label for label in labels if not re.fullmatch(r"\d+,5", label)]  # Half a grade.
    # "Medium High" may stand beside "Medium" and "High", so spaces need more evidence.
    for separator, fewest in ((" ?[;|,] ?", 1), (" ", 3)):
        parts = {label: set(re.split(separator, label)) for label in labels}
        joined = [j for j, p in parts.items() if len(p) > 1 and p <= counts.keys()]
        if len(joined) >= fewest and sum(counts[j] for j in joined) > counts.total() / 100:
            return joined
    return []


def names_for_indices(classes: Sequence[str] | None) -> Sequence[str] | None:
    """Returns `classes` if numeric labels can only be indices into them, not their names."""
    if not classes or all(np.isfinite(cells.number_of(name)) for name in classes):
        return None
    return classes


def people_of(groups: Any, where: str) -> np.ndarray:
    """Writes people's identifiers as text, so that one person spelled two ways stays one."""
    people = cells.each(cells.key_of, cells.texts_of(np.ravel(groups)))
    if np.ndim(groups) != 1 or (people == "").any():
        raise InputError(f"A record of {where} has no group, or several. Name each one's person.")
    return people


def check_labels(
    labels: np.ndarray, classes: Sequence[str] | None, where: str, least: int = 2
) -> None:
    """Refuses labels that cannot train a classifier, and warns of those that will be ignored.

    The messages are for the data's owner, and change nothing that is shipped.
    """
    counts = collections.Counter(labels)
    found = [label for label in counts if label]
    if classes:
        indices = class_indices(classes, found)
        count, strangers = len(set(indices[indices >= 0])), sorted(compress(found, indices < 0))
    else:
        count, strangers = len(set(map(cells.label_key, found)) - {""}), []
    if count < least:
        has = "only one class" if count else "no labels"
        has += f" besides {strangers[:5]}, which are not among the classes" if strangers else ""
        raise InputError(f"{where} has {has}. Check the labels, --label and --classes.")
    if count > limits.MOST_CLASSES or (not classes and count > max(100, len(labels) / 2)):
        raise InputError(
            f"{where} has {count:,} different labels in {len(labels):,} records, and the limit is "
            f"{limits.MOST_CLASSES:,}, or half the records. Check that they are no measurements "
            f"or identifiers, or merge some of the classes. {_NO_REGRESSION}"
        )
    if unused := sum(counts[label] for label in ("", *strangers)):
        _LOG.warning(
            "%s: %d records have no label or one outside the classes%s, and teach the model "
            "nothing.",
            *(where, unused, f" (such as {strangers[0]!r})" if strangers else ""),
        )
