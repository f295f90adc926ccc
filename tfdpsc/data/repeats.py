"""Findings of people with several rows, and of records that were made from other records.

Samples are drawn with a fixed seed, so that a verdict repeats.
"""

import collections
import functools
import itertools
import re
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
from PIL import Image
from scipy import ndimage

from tfdpsc.data import splits, storage
from tfdpsc.data.cells import CellArray
from tfdpsc.data.records import Records
from tfdpsc.data.schema import Schema

# These are matched against a column's name in lower case, with nothing between its words.
_WHO = (
    "pat|pt|patient|patiente?n|paciente|paziente|person|people|individual|subj|subject|"
    "participant|proband|respondent|volunteer|donor|cust|customer|client|cliente|kunden?|user|"
    "usuario|member|employee|emp|student|pupil|child|applicant|borrower|claimant|policyholder|"
    "passenger|driver|account|acct|household|family|author|speaker|sender|writer|visitor|player"
)
_ID = "id|ids|identifier|no|nr|nbr|num|number|nummer|key|code|ref|hash|uuid|guid|name"
_PERSON = (
    rf"(id)?({_WHO})({_ID})?|.*({_WHO})(id|uuid)|id|pid|uid|mrn|ssn|(nhs|medicalrecord)({_ID})"
    r"|e?mail(address)?|fullname|usubjid|eid"
)
_KEY = r".*(id|uuid|key|name|nbr|number)"
_THING = (
    r".*(zip|postal|postcode|city|town|county|district|region|tract|country|store|shop|branch|site|"
    r"clinic|hospital|school|station|product|item|sku|model|movie|flight|route|date|day|week|"
    r"month|year|time|hour).*"
)
_FEATURE = "age|sex|gender|race|ethnicity|height|dob|.*birth.*|blood(type|group)"
_TRAIT = f"(patient|customer|user)?({_FEATURE})"

_MOST_CELLS, _MOST_ROWS, _MOST_POINTS, _MOST_PAIRS = 5_000_000, 50_000, 20_000, 2000
_FEWEST_PEOPLE = 20
_STABLE = 0.9  # Cohen's κ, between two rows that share a value.
_PROBES = 128  # How many records are compared with all the others.
_LEAST_SHARE = 0.2
_SHORTEST_LONG_TEXT, _STRETCH, _SIDE = 25, 6, 16
_OR_DECLARE = "If each record is truly a different person's, declare that with --group_column=none."


def within(records: Records, declared: Schema) -> Iterator[str]:
    """Finds that records which name no groups are not each a different person's."""
    width = len(records.x) if isinstance(records.x, dict) else records.x[0].size
    count = min(len(records), _MOST_ROWS, max(_MOST_CELLS // width, 1000))
    sample = records.take(np.random.default_rng(0).choice(len(records), count, replace=False))
    assert sample.labels is not None
    columns = _named_columns(sample)
    columns |= {} if isinstance(sample.x, dict) else _vector_columns(sample.x, declared)
    people = _people_in_paths(records), _people_in_columns(records, columns, sample.labels)
    copies = [_equal_rows(records), _interpolated_rows(columns, sample.labels[:_MOST_POINTS])]
    if not isinstance(records.x, dict):
        copies += [_near_copies(records.x), _overlapping_windows(records.x, declared)]
    # A person's rows are often equal too, and then the first cure is the right one.
    if found := " ".join(filter(None, (next(check, "") for check in people))):
        yield (
            f"{found} Such a person loses many times ε, and error rates would not hold for new "
            f"people. To drop or hide their names is no cure. {_OR_DECLARE}"
        )
    elif found := next(itertools.chain(*copies), ""):
        yield (
            f"{found} A source loses ε for each record that was made from it. Give it once: for "
            "more passes raise --epochs, and for a rare class give --class_weights=balanced. Or "
            f"make the source the unit of privacy with --group_column. {_OR_DECLARE}"
        )


def people_across_groups(records: Records) -> Iterator[str]:
    """Finds people who span several groups, where the groups are visits or the like."""
    groups, varieties = splits.unit_index(records), {}
    for name, column in _named_columns(records).items():
        if _is(_KEY, name):
            codes = _codes_of(column)
            varieties[name] = _variety(codes), _variety(codes, groups)
    grouping = [name for name in varieties if set(varieties[name]) == {groups.max() + 1}]
    if grouping and not any(map(names_people, grouping)):
        for name, (values, pairs) in varieties.items():
            if names_people(name) and _FEWEST_PEOPLE <= values < pairs:
                yield (
                    f"The groups are those of {grouping[0]!r}, but the people in {name!r} are each "
                    f"in several. Give {name!r} as --group_column."
                )


def identifiers(records: Records) -> np.ndarray:
    """Returns a hash of each value in the columns that name one person a row.

    A bare `id` is left out, as it often starts anew in each file.
    """
    import pandas as pd

    hashes = [np.zeros(0, np.uint64)]
    for name, column in _named_columns(records).items():
        if names_people(name) and _key_of(name) != "id" and _is_distinct(column, 0.9):
            keys = column[~column.is_missing()].keys()
            hashes.append(pd.util.hash_array(_key_of(name) + " " + keys))
    return np.concatenate(hashes)


def people_in_both(records: Records, trained_on: np.ndarray) -> Iterator[str]:
    """Finds people in a later file whom earlier data names too, given its `identifiers`."""
    if count := np.isin(identifiers(records), trained_on).sum():
        yield (
            f"{count:,} of these records name a person who is in the model's earlier data too, and "
            f"would pay twice. Give only other people's records. {_OR_DECLARE}"
        )


def names_people(name: str) -> bool:
    """Whether a column with this name would say whose each row is."""
    return _is(_PERSON, name)


def numeric_arrays(x: np.ndarray, declared: Schema) -> dict[str, np.ndarray]:
    """Returns the numeric arrays in rows of `Records.x`, by name."""
    return {name: a for name, a in (declared.unpacked(x) or {"x": x}).items() if a.dtype != object}


def _is(pattern: str, name: str) -> bool:
    return bool(re.fullmatch(pattern, _key_of(name)))


def _key_of(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def _named_columns(records: Records) -> dict[str, CellArray]:
    return {**(records.x if isinstance(records.x, dict) else {}), **records.dropped}


def _vector_columns(x: np.ndarray, declared: Schema) -> dict[str, CellArray]:
    """Returns the columns of the numeric arrays that give each record a number or a vector."""
    return {
        name if array[0].size == 1 else f"{name}[:, {index}]": CellArray(pa.array(values))
        for name, array in numeric_arrays(x, declared).items()
        if array.ndim <= 2
        for index, values in enumerate(array.reshape(len(array), -1).T)
    }


def _codes_of(column: CellArray) -> np.ndarray:
    """Numbers a column's distinct cells from 0."""
    return column.arrow().dictionary_encode(null_encoding="encode").indices.to_numpy()


def _variety(*codes: np.ndarray) -> int:
    """Counts the distinct combinations."""
    ordered = np.array(codes)[:, np.lexsort(codes)]
    return 1 + np.diff(ordered).any(axis=0).sum()


def _is_distinct(column: CellArray, share: float = 1.0) -> bool:
    return len(column.arrow().unique()) >= share * len(column)


def _people_in_paths(records: Records) -> Iterator[str]:
    """Looks for a layout like CLASS/PERSON/IMAGE, and for names like patient12_left.png."""
    if records.names is None:
        return
    classes = set(records.labels if records.labels is not None else ())
    folders = [name.split("/")[-2] for name in records.names if name.count("/") > 1]
    hits = (re.search(rf"(?i)(?<![a-z])(?:{_WHO})[ _-]?\d+", name) for name in records.names)
    for people, fewest in (
        (collections.Counter(hit[0] for hit in hits if hit), 2),
        (collections.Counter(name for name in folders if name not in classes), _FEWEST_PEOPLE),
    ):
        if fewest <= len(people) < people.total():
            yield (
                f"The pictures' paths seem to name people who repeat: {people.most_common(1)[0][0]}"
                " has several. Arrange them as CLASS/PERSON/IMAGE and give --group_column=folder, "
                "or name each one's person in a labels file."
            )


def _people_in_columns(
    records: Records, sample: dict[str, CellArray], labels: np.ndarray
) -> Iterator[str]:
    """Looks for a column that identifies people by its name, or by what else it fixes."""
    suspects = [name for name in sample if not _is(_TRAIT, name) and _may_identify(sample[name])]
    if not suspects:
        return
    # A name is evidence enough for even one repeat, which a sample could miss.
    whole = sample | _named_columns(records)
    for name, stable in _stable_columns(sample | {"the label": CellArray.of(labels)}, suspects):
        marks = [] if names_people(name) else _marks_of_a_person(name, stable)
        if not (marks or names_people(name)):
            continue
        column = sample[name] if marks else whole[name]
        counts, numbers = np.bincount(_codes_of(column[~column.is_missing()])), column.numbers()
        # A few values that many rows share are kinds of people, as in a column `customer`.
        is_kind = len(counts) < (2 if _is(_KEY, name) else _FEWEST_PEOPLE)
        # A column `people` or `child` may count them: the higher the number, the fewer its rows.
        is_small = np.mean(numbers <= np.nanmax(numbers, initial=0) / 5) > 0.7
        is_tally = is_small and not marks and not _is(_KEY, name)
        if not (is_kind or is_tally) and counts.max() > 1:
            evidence = f", and rows with one value agree in {marks[:4]}" if marks else ""
            yield (
                f"The column {name!r} seems to name people who repeat: one value has "
                f"{counts.max():,} rows{evidence}. Give it as --group_column, which protects each."
            )


def _may_identify(column: CellArray) -> bool:
    """Whether the cells are whole numbers or texts, rather than measurements or dates."""
    head = column[:1000]
    return not (np.nan_to_num(head.numbers()) % 1).any() and np.isnan(head.days()).all()


def _stable_columns(
    columns: dict[str, CellArray], suspects: list[str]
) -> Iterator[tuple[str, dict[str, np.ndarray]]]:
    """Yields each suspect with the other columns in which two rows that share its value agree.

    Each of those comes with one code for each of the suspect's values.
    """
    names, codes = list(columns), np.column_stack(list(map(_codes_of, columns.values())))
    by_chance = np.array([np.square(np.bincount(one) / len(one)).sum() for one in codes.T])
    for name in suspects:
        own = codes[:, names.index(name)]
        order, counts = np.argsort(own, kind="stable"), np.bincount(own)
        starts = (np.cumsum(counts) - counts)[counts > 1][:_MOST_PAIRS]
        first, second = codes[order[starts]], codes[order[starts + 1]]
        # Rows that are equal throughout agree in everything, whoever they are about.
        differs = (first != second).any(axis=1)
        agreement = (first == second)[differs].sum(axis=0) / max(differs.sum(), 1)
        is_stable = (agreement - by_chance >= _STABLE * (1 - by_chance)) & (by_chance < 0.75)
        stable = np.flatnonzero(is_stable & (differs.sum() >= _FEWEST_PEOPLE))
        yield name, {names[i]: first[differs, i] for i in stable if names[i] != name}


def _marks_of_a_person(name: str, stable: dict[str, np.ndarray]) -> list[str]:
    """Returns the columns that are stable within the values of one, if those describe people.

    They do if they are named as traits are, or if two of them vary apart. A postcode fixes a town
    and a state, but the town alone fixes the state.
    """
    traits = {other: codes for other, codes in stable.items() if _is(_TRAIT, other)}
    if traits and (_is(_KEY, name) or _variety(*traits.values()) >= _FEWEST_PEOPLE):
        return list(traits)
    # Another spelling of the same key, such as a name beside a number, shows nothing.
    apart = [codes for codes in stable.values() if _variety(codes) < 0.9 * len(codes)]
    is_varied = apart and _variety(*apart) >= max(_FEWEST_PEOPLE, 1.2 * max(map(_variety, apart)))
    fixes_the_label = _is(_KEY, name) and "the label" in stable and len(stable) > 1
    return list(stable) if (is_varied or fixes_the_label) and not _is(_THING, name) else []


def _equal_rows(records: Records) -> Iterator[str]:
    """Finds a class with far more equal rows than the variety of the data explains.

    Where different people have equal rows by chance, still more have rows that differ in just one
    value. Copies have no such neighbours.
    """
    labels = np.asarray(records.labels)
    if isinstance(records.x, dict):  # A row number would hide them.
        x = {name: c for name, c in records.x.items() if not _is_row_number(name, c)}
        records = Records(x, labels) if 0 < len(x) < len(records.x) else records
    digests = splits.row_digests(records).view("S32")
    _, distinct, counts = np.unique(digests, return_index=True, return_counts=True)
    for label in sorted(set(labels[distinct[counts > 1]]) - {""}):
        is_own = labels[distinct] == label
        copies, repeated = counts[is_own], np.flatnonzero(is_own & (counts > 1))
        excess = np.mean(copies > 1) - _LEAST_SHARE - 1.5 / np.sqrt(len(copies))
        is_multiple = len(copies) >= 20 and np.gcd.reduce(copies) > 1
        if is_multiple or (excess > 0 and excess > _neighboured(records.take(distinct), repeated)):
            yield (
                f"The {copies.sum():,} records of class {label!r} are copies of {len(copies):,}, "
                "as `repeat` or oversampling makes them."
            )


def _is_row_number(name: str, column: CellArray) -> bool:
    def fits(part: CellArray) -> bool:
        return _is_distinct(part) and (_is(_KEY, name) or bool(np.all(part.numbers() % 1 == 0)))

    return fits(column[:100]) and fits(column)


def _neighboured(records: Records, probes: np.ndarray) -> float:
    """Returns the share of the rows `probes` from which another row differs in one value."""
    x, is_long = records.x, np.False_
    if isinstance(x, dict):
        values = np.column_stack(list(map(_codes_of, x.values())))
        lengths = np.array([np.median(list(map(len, column[:1000]))) for column in x.values()])
        is_long = (lengths >= _SHORTEST_LONG_TEXT) & (values.max(0) > len(values) / 2)
    else:
        values = np.nan_to_num(x.reshape(len(x), -1))
    # Two long texts are not one step apart, and one category changes two of its indicator columns.
    is_indicator = ((values == values.min(0)) | (values == values.max(0))).all(0)
    weights, has_neighbour = np.where(is_long, 2, np.where(is_indicator, 0.5, 1)), []
    most = np.clip(2**30 // values.size, 16, _PROBES)
    for row in values[np.random.default_rng(0).permutation(probes)[:most]]:
        steps = np.concatenate([(block != row) @ weights for block in storage.blocks_of(values)])
        has_neighbour.append(((steps > 0) & (steps <= 1)).any())
    return float(np.mean(has_neighbour))


def _interpolated_rows(sample: dict[str, CellArray], labels: np.ndarray) -> Iterator[str]:
    """Finds a class whose rows lie exactly between two of their neighbours, as SMOTE's do."""
    numbers = (np.nan_to_num(column[: len(labels)].numbers()) for column in sample.values())
    # Whole numbers, and steps on a coarse scale, fall in line by chance.
    fine = (c / c.std() for c in numbers if (c % 1).any() and len(np.unique(c)) > len(c) / 4)
    x = np.array(list(itertools.islice(fine, 32))).T
    if x.shape[-1] < 3 or np.linalg.matrix_rank(np.corrcoef(x.T), 1e-6) < 3:
        return  # Too few measures, though perhaps in several units.
    for label in sorted(set(labels))[:20]:
        rows, is_between = x[labels == label], []
        for row in rows[: _PROBES // 4]:
            gaps = rows - row
            lengths = np.sqrt(np.einsum("ij,ij->i", gaps, gaps))
            near = np.flatnonzero(lengths)
            near = near[np.argpartition(lengths[near], 100)[:100]] if len(near) > 100 else near
            directions = gaps[near] / lengths[near, None]
            is_between.append((directions @ directions.T).min(initial=0) < 1e-9 - 1)
        if len(rows) >= 50 and np.mean(is_between) > _LEAST_SHARE:
            yield f"Many records of class {label!r} lie between two others, as SMOTE makes them."


def _overlapping_windows(x: np.ndarray, declared: Schema) -> Iterator[str]:
    """Finds records that were cut from one signal, so that one's last steps are inside another."""
    if declared.kind != "array" or declared.dtype == "uint8" or x.shape[1] < 2 * _STRETCH:
        return
    x = x[: max(100, _MOST_CELLS // x[0].size)]
    steps = np.nan_to_num(x.reshape(*x.shape[:2], -1)).sum(axis=2, dtype=float)
    stretches = np.lib.stride_tricks.sliding_window_view(steps, _STRETCH, axis=1)
    keys = np.einsum("rsk,k->rs", stretches, np.sqrt(np.arange(2, 2 + _STRETCH)))
    # Only varied, fractional readings are too unlikely to come twice.
    is_telling = [len(set(end)) == _STRETCH and (end % 1).any() for end in stretches[:_PROBES, -1]]
    if np.mean(np.isin(keys[:_PROBES, -1], keys[:, :-1]) & is_telling) > _LEAST_SHARE:
        yield "The records are windows that overlap. Their source is a person or a recording."


def _near_copies(x: np.ndarray) -> Iterator[str]:
    """Finds pictures that are far nearer to one other than to those that merely look alike.

    Brightness, contrast, noise, flips, quarter turns and small shifts and turns are seen through.
    """
    if len(x) < 100 or x.ndim not in (3, 4) or min(x.shape[1:3]) < 8 or x.shape[3:] > (4,):
        return
    rows = np.random.default_rng(0).permutation(len(x))[:_MOST_POINTS]
    small = np.concatenate([_thumbnails(block) for block in storage.blocks_of(x, rows)])
    pool, probes = _unit_rows(small), small[:_PROBES]
    likeness = functools.reduce(np.maximum, (_unit_rows(v) @ pool.T for v in _variants(probes)))
    np.fill_diagonal(likeness, -1)
    # The 60th nearest picture merely looks alike. If a source has more copies, the 400th does.
    ranks = [0, min(0.05, 60 / len(pool)), min(0.25, 400 / len(pool))]
    nearest, alike, far = np.quantile(np.sqrt(np.maximum(1 - likeness, 0)), ranks, axis=1)
    if (share := np.mean(nearest < np.maximum(0.4 * alike, 0.2 * far))) > _LEAST_SHARE:
        yield (
            f"About {share:.0%} of the pictures have a near copy, as augmented ones or a video's "
            "frames do. Augment with Keras's Random layers in the model, or arrange the files as "
            "CLASS/SOURCE/IMAGE for --group_column=folder."
        )


def _thumbnails(pictures: np.ndarray) -> np.ndarray:
    """Returns grey pictures of `_SIDE` pixels a side, each the mean of those that it covers."""
    grey = np.nan_to_num(pictures.reshape(*pictures.shape[:3], -1).mean(axis=3, dtype=np.float32))
    eyes = (Image.fromarray(np.eye(n, dtype=np.float32)) for n in grey.shape[1:])
    rows, columns = (np.asarray(e.resize((e.width, _SIDE), Image.Resampling.BOX)) for e in eyes)
    return rows @ grey @ columns.T


def _variants(pictures: np.ndarray) -> Iterator[np.ndarray]:
    for mirrored in (pictures, pictures[:, :, ::-1]):
        yield from (np.rot90(mirrored, turns, axes=(1, 2)) for turns in range(1, 4))
        for angle in (0, -10, 10):
            turned = ndimage.rotate(mirrored, angle, (1, 2), reshape=False, order=1, mode="nearest")
            padded = np.pad(turned, ((0, 0), (1, 1), (1, 1)), "edge")
            for top, left in itertools.product(range(3), repeat=2):
                yield padded[:, top : top + _SIDE, left : left + _SIDE]


def _unit_rows(pictures: np.ndarray) -> np.ndarray:
    """Leaves out the border, which a shift or a turn fills in."""
    rows = pictures[:, 1:-1, 1:-1].reshape(len(pictures), -1)
    rows = rows - rows.mean(axis=1, keepdims=True)
    return rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-12)
