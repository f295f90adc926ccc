"""Findings of people with several rows, and of records that were made from other records."""

import collections
import itertools
import re
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
from PIL import Image

from tfdpsc.data import splits, storage
from tfdpsc.data.cells import CellArray
from tfdpsc.data.records import Records
from tfdpsc.data.schema import Schema, unpacked

_MOST_CELLS = 5_000_000


def _sampled(records: Records, most_rows: int) -> Records:
    """Returns random rows, in random order. The seed is fixed so that a verdict repeats."""
    width = len(records.x) if isinstance(records.x, dict) else records.x[0].size
    count = min(len(records), most_rows, max(_MOST_CELLS // width, 1000))
    return records.take(np.random.default_rng(0).choice(len(records), count, replace=False))


def arrays_of(x: np.ndarray, declared: Schema) -> dict[str, np.ndarray]:
    """Returns the numeric arrays in rows of `Records.x`, by name."""
    arrays = unpacked(x, declared.arrays) if declared.arrays else {"x": x}
    return {name: array for name, array in arrays.items() if array.dtype != object}


def _columns_of(records: Records, declared: Schema) -> dict[str, CellArray]:
    """Returns a table's columns, the dropped ones too, or those of arrays of vectors."""
    if isinstance(records.x, dict):
        return {**records.x, **records.dropped}
    columns = dict(records.dropped)
    if records.x.ndim == 2:
        for name, array in arrays_of(records.x, declared).items():
            vectors = list(array.reshape(len(array), -1).T) if array.ndim <= 2 else []
            for index, values in enumerate(vectors):
                key = name if len(vectors) == 1 else f"{name}[:, {index}]"
                columns[key] = CellArray(pa.array(values))
    return columns


def _codes_of(column: CellArray) -> np.ndarray:
    """Numbers a column's distinct cells from 0."""
    return column.arrow().dictionary_encode(null_encoding="encode").indices.to_numpy()


def _values_of(records: Records, rows: np.ndarray) -> np.ndarray:
    """Returns a matrix whose entries are equal where the inputs of these rows are."""
    if isinstance(records.x, dict):
        return np.column_stack([_codes_of(column[rows]) for column in records.x.values()])
    return np.nan_to_num(storage.gather(records.x, rows).reshape(len(rows), -1))


# These are matched against a column's name in lower case, with nothing between its words.
_WHO = (
    "pat|pt|patient|patiente?n|paciente|paziente|person|people|individual|subj|subject|"
    "participant|proband|respondent|volunteer|donor|cust|customer|client|cliente|kunden?|user|"
    "usuario|member|employee|emp|student|pupil|child|applicant|borrower|claimant|policyholder|"
    "passenger|driver|account|acct|household|family|author|speaker|sender|writer|visitor|player"
)
_KEY = "id|ids|identifier|no|nr|nbr|num|number|nummer|key|code|ref|hash|uuid|guid|name"
_PERSON = re.compile(
    rf"(id)?({_WHO})({_KEY})?|.*({_WHO})(id|uuid)|id|pid|uid|mrn|ssn|(nhs|medicalrecord)({_KEY})"
    r"|e?mail(address)?|fullname|usubjid|eid"
)
_SOME_KEY = re.compile(r".*(id|uuid|key|name|nbr|number)")
_THING = re.compile(
    r".*(zip|postal|postcode|city|town|county|district|region|tract|country|store|shop|branch|site|"
    r"clinic|hospital|school|station|product|item|sku|model|movie|flight|route|date|day|week|"
    r"month|year|time|hour).*"
)
_TRAIT = re.compile(
    r"(patient|customer|user)?(age|sex|gender|race|ethnicity|height|dob|.*birth.*|blood(type|group))"
)
_PERSON_IN_FILE_NAME = re.compile(rf"(?<![a-z])(?:{_WHO})[ _-]?\d+", re.I)

_MOST_ROWS, _MOST_PAIRS = 50_000, 2000
_FEWEST_PEOPLE = 20
_STABLE = 0.9  # Cohen's κ, between two rows that share a value.
_CURE = (
    "or declare with --group_column=none that each row is a different person's. To drop or hide "
    "it is no cure"
)


def repeated_people(records: Records, declared: Schema) -> Iterator[str]:
    """Finds a column, a folder or a file name that seems to name people who repeat."""
    yield from _in_file_names(records)
    sample = _sampled(records, _MOST_ROWS)
    columns = _columns_of(sample, declared)
    if not columns:
        return
    assert sample.labels is not None
    others = {**columns, "the label": CellArray.of(sample.labels)}
    agreement = _Agreement(others)
    # A name is evidence enough for even one repeat, which a sample could miss.
    whole = columns | _named_columns(records)
    for name, column in columns.items():
        key = _key_of(name)
        if _TRAIT.fullmatch(key) or not _may_identify(column):
            continue
        if names_people(name):
            column, evidence = whole[name], ""
        elif stable := agreement.marks_of_a_person(name):
            evidence = f", and rows with one value agree in {', '.join(map(repr, stable[:4]))}"
        else:
            continue
        counts = np.bincount(_codes_of(column[~column.is_missing()]))
        # A few values that many rows share are kinds of people, as in a column `customer`.
        fewest = 2 if _SOME_KEY.fullmatch(key) else _FEWEST_PEOPLE
        if len(counts) >= fewest and counts.max() > 1 and not _is_a_tally(column, key):
            yield (
                f"The column {name!r} seems to name people who repeat: one value has "
                f"{counts.max():,} rows{evidence}. Such a person loses many times ε, and error "
                "rates would not hold for new people. Give that column as --group_column, which "
                f"protects each person, {_CURE}."
            )
            return


def people_across_groups(records: Records) -> Iterator[str]:
    """Finds people who span several groups, where the groups are visits or the like."""
    assert records.groups is not None
    columns, groups = _named_columns(records), splits.unit_index(records)

    def variety(name: str) -> tuple[int, int]:
        """Counts the column's values, and its pairs with a group."""
        codes = _codes_of(columns[name])
        return codes.max() + 1, len(np.unique(codes * np.int64(len(groups)) + groups))

    count = groups.max() + 1
    keys = {name: variety(name) for name in columns if _SOME_KEY.fullmatch(_key_of(name))}
    grouping = [name for name in keys if keys[name] == (count, count)]
    if grouping and not any(map(names_people, grouping)):
        for name, (values, pairs) in keys.items():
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
    """Finds held-out people whom the training data names too, given its `identifiers`."""
    if count := np.isin(identifiers(records), trained_on).sum():
        yield (
            f"{count:,} of the held-out records name a person who is in the training data too. "
            "Such people would pay twice, and error rates would not hold for new people. Calibrate "
            f"on other people, {_CURE}."
        )


def _named_columns(records: Records) -> dict[str, CellArray]:
    return {**(records.x if isinstance(records.x, dict) else {}), **records.dropped}


def _is_distinct(column: CellArray, share: float = 1.0) -> bool:
    return len(column.arrow().unique()) >= share * len(column)


def names_people(name: str) -> bool:
    """Whether a column with this name would say whose each row is."""
    return bool(_PERSON.fullmatch(_key_of(name)))


def _key_of(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def _may_identify(column: CellArray) -> bool:
    """Whether the cells are whole numbers or texts, rather than measurements or dates."""
    head = column[:1000]
    return not (np.nan_to_num(head.numbers()) % 1).any() and np.isnan(head.days()).all()


def _is_a_tally(column: CellArray, key: str) -> bool:
    """A column `people` or `child` may count them: the higher the number, the fewer its rows."""
    numbers = column.numbers()
    is_small = np.mean(numbers <= np.nanmax(numbers, initial=0) / 5) > 0.7
    return bool(is_small and not _SOME_KEY.fullmatch(key) and _PERSON.fullmatch(key))


class _Agreement:
    """Tells in which columns two rows agree, if they share a value in another."""

    def __init__(self, columns: dict[str, CellArray]) -> None:
        self._names = list(columns)
        self._codes = np.column_stack([_codes_of(column) for column in columns.values()])
        shares = (np.bincount(codes) / len(codes) for codes in self._codes.T)
        self._by_chance = np.array([share @ share for share in shares])

    def marks_of_a_person(self, name: str) -> list[str]:
        """Returns the columns that are stable within the values of one, if those describe people.

        They do if they are named as traits are, or if two of them vary apart. A postcode fixes a
        town and a state, but the town alone fixes the state.
        """
        stable = self._stable_within(self._names.index(name))
        traits = [n for n in stable if _TRAIT.fullmatch(_key_of(n))]
        is_thing, is_key = (pattern.fullmatch(_key_of(name)) for pattern in (_THING, _SOME_KEY))
        if traits and (is_key or _variety(*map(stable.get, traits)) >= _FEWEST_PEOPLE):
            return traits
        if is_thing or not stable:
            return []
        if is_key and "the label" in stable and len(stable) > 1:
            return list(stable)
        values = _variety(np.arange(len(next(iter(stable.values())))))
        # Another spelling of the same key, such as a name beside a number, shows nothing.
        apart = [codes for codes in stable.values() if _variety(codes) < 0.9 * values]
        joint = _variety(*apart) if apart else 0
        is_varied = joint >= max(_FEWEST_PEOPLE, 1.2 * max(map(_variety, apart), default=0))
        return list(stable) if is_varied else []

    def _stable_within(self, index: int) -> dict[str, np.ndarray]:
        """Compares two rows for each value. Returns one code for each value, by stable column."""
        order = np.argsort(self._codes[:, index], kind="stable")
        ordered = self._codes[order, index]
        starts = np.flatnonzero(np.r_[True, ordered[1:] != ordered[:-1]][:-1])
        starts = starts[ordered[starts] == ordered[starts + 1]][:_MOST_PAIRS]
        first, second = self._codes[order[starts]], self._codes[order[starts + 1]]
        same = first == second
        # Rows that are equal throughout agree in everything, whoever they are about.
        first, same = first[~same.all(axis=1)], same[~same.all(axis=1)]
        if len(same) < _FEWEST_PEOPLE:
            return {}
        chance = self._by_chance
        is_stable = (same.mean(axis=0) - chance >= _STABLE * (1 - chance)) & (chance < 0.75)
        return {self._names[i]: first[:, i] for i in np.flatnonzero(is_stable) if i != index}


def _variety(*codes: np.ndarray | None) -> int:
    """Counts the distinct combinations."""
    return len(np.unique(np.array(codes), axis=1).T)


def _in_file_names(records: Records) -> Iterator[str]:
    """Looks for a layout like CLASS/PERSON/IMAGE, and for names like patient12_left.png."""
    if records.names is None:
        return
    paths = [name.split("/") for name in records.names]
    folders = collections.Counter(path[-2] for path in paths if len(path) > 2)
    for label in set(records.labels if records.labels is not None else ()):
        del folders[label]
    hits = (_PERSON_IN_FILE_NAME.search(name) for name in records.names)
    named = collections.Counter(match[0] for match in hits if match)
    for counts, fewest in ((named, 2), (folders, _FEWEST_PEOPLE)):
        if len(counts) >= fewest and (most := counts.most_common(1)[0])[1] > 1:
            yield (
                f"The pictures' paths seem to name people who repeat: {most[0]!r} has {most[1]:,}. "
                "Such a person loses many times ε. Arrange them as CLASS/PERSON/IMAGE and give "
                f"--group_column=folder, or name each one's person in a labels file, {_CURE}."
            )
            return


_PROBES = 128  # How many records are compared with all the others.
_LEAST_SHARE = 0.2
_SHORTEST_LONG_TEXT, _STRETCH = 25, 6
_SIDE, _MOST_PICTURES = 16, 20_000
_REBALANCE = "For more passes raise --epochs, and for a rare class give --class_weights=balanced"
_OR_DECLARE = "If each is truly a different person's, declare that with --group_column=none."


def equal_rows(records: Records) -> Iterator[str]:
    """Finds a class with far more equal rows than the variety of the data explains.

    Where different people have equal rows by chance, still more have rows that differ in just one
    value. Copies have no such neighbours.
    """
    if isinstance(records.x, dict):  # A row number would hide them.
        x = {
            name: column
            for name, column in records.x.items()
            if not (_is_distinct(column[:1000]) and _is_row_number(name, column))
        }
        records = Records(x, records.labels) if 0 < len(x) < len(records.x) else records
    assert records.labels is not None
    _, distinct, counts = np.unique(
        splits.row_digests(records).view("S32"), return_index=True, return_counts=True
    )
    repeats = distinct[counts > 1]
    for label in sorted(set(records.labels[repeats]) - {""}):
        copies = counts[records.labels[distinct] == label]
        share, error = np.mean(copies > 1), 1.5 / np.sqrt(len(copies))
        is_multiple = len(copies) >= 20 and np.gcd.reduce(copies) > 1
        probes = np.flatnonzero((counts > 1) & (records.labels[distinct] == label))
        if is_multiple or (
            share > _LEAST_SHARE + error
            and share > _LEAST_SHARE + error + _share_with_neighbours(records, distinct, probes)
        ):
            yield (
                f"The {copies.sum():,} records of class {label!r} are copies of {len(copies):,}, "
                "as `repeat` or oversampling makes them. A record loses ε for each copy. Give each "
                f"record once. {_REBALANCE}. {_OR_DECLARE}"
            )
            return


def _is_row_number(name: str, column: CellArray) -> bool:
    is_key = _SOME_KEY.fullmatch(_key_of(name)) or np.all(column.numbers() % 1 == 0)
    return bool(is_key) and _is_distinct(column)


def _share_with_neighbours(records: Records, distinct: np.ndarray, probes: np.ndarray) -> float:
    """Returns the share of `distinct[probes]` from which another row differs in one value."""
    values = _values_of(records, distinct)
    # One category that is spread over indicator columns changes two of them.
    weights = np.where(((values == values.min(0)) | (values == values.max(0))).all(0), 0.5, 1.0)
    if isinstance(records.x, dict):  # Two long texts are not one step apart.
        lengths = [
            np.median([len(cell) for cell in c[distinct[:1000]]]) for c in records.x.values()
        ]
        weights[(np.array(lengths) >= _SHORTEST_LONG_TEXT) & (values.max(0) > len(values) / 2)] = 2
    most = np.clip(2**30 // values.size, 16, _PROBES)
    has_neighbour = []
    for row in values[np.random.default_rng(0).permutation(probes)[:most]]:
        steps = np.concatenate([(block != row) @ weights for block in storage.blocks_of(values)])
        has_neighbour.append(((steps > 0) & (steps <= 1)).any())
    return float(np.mean(has_neighbour))


def interpolated_rows(records: Records, declared: Schema) -> Iterator[str]:
    """Finds a class whose rows lie exactly between two of their neighbours, as SMOTE's do."""
    sample = _sampled(records, _MOST_PICTURES)
    assert sample.labels is not None
    columns = [np.nan_to_num(c.numbers()) for c in _columns_of(sample, declared).values()]
    # Whole numbers, and steps on a coarse scale, fall in line by chance.
    columns = [c / c.std() for c in columns if len(np.unique(c)) > len(c) / 4 and (c % 1).any()]
    if len(columns) < 3:
        return
    x = np.column_stack(columns[:32])
    if np.linalg.matrix_rank(np.corrcoef(x.T), 1e-6) < 3:  # One measure, in several units.
        return
    for label in sorted(set(sample.labels))[:20]:
        rows, between = x[sample.labels == label], []
        for row in rows[: _PROBES // 4] if len(rows) >= 50 else ():
            gaps = rows - row
            lengths = np.linalg.norm(gaps, axis=1)
            near = np.argsort(lengths)[np.count_nonzero(lengths == 0) :][:100]
            directions = gaps[near] / lengths[near, None]
            between.append((directions @ directions.T).min(initial=0) < 1e-9 - 1)
        if between and np.mean(between) > _LEAST_SHARE:
            yield (
                f"Many records of class {label!r} lie exactly between two others, as SMOTE makes "
                "them. A record loses ε for each that was made from it. Give the original records. "
                f"{_REBALANCE}. {_OR_DECLARE}"
            )
            return


def overlapping_windows(records: Records, declared: Schema) -> Iterator[str]:
    """Finds records that were cut from one signal, so that one's last steps are inside another."""
    if (
        declared.kind != "array"
        or declared.dtype == "uint8"
        or declared.input_shape[0] < 2 * _STRETCH
    ):
        return
    assert isinstance(records.x, np.ndarray)
    x = records.x[: max(100, _MOST_CELLS // records.x[0].size)]
    steps = np.nan_to_num(x.reshape(*x.shape[:2], -1)).sum(axis=2, dtype=float)
    stretches = np.lib.stride_tricks.sliding_window_view(steps, _STRETCH, axis=1)
    keys, probes = (
        np.einsum("rsk,k->rs", stretches, np.sqrt(np.arange(2, 2 + _STRETCH))),
        slice(_PROBES),
    )
    # Only varied, fractional readings are too unlikely to come twice.
    is_telling = [len(set(last)) == _STRETCH and (last % 1).any() for last in stretches[probes, -1]]
    if np.mean(np.isin(keys[probes, -1], keys[:, :-1]) & is_telling) > _LEAST_SHARE:
        yield (
            "The records are windows that overlap, so one reading is in several and loses ε for "
            "each. Give each window's person, or its recording, with --group_column. Or cut "
            f"windows that do not overlap. {_OR_DECLARE}"
        )


def near_copies(records: Records) -> Iterator[str]:
    """Finds pictures that are far nearer to one other than to those that merely look alike.

    Brightness, contrast, noise, flips, quarter turns and small shifts and turns are seen through.
    """
    x = records.x
    if isinstance(x, dict) or len(x) < 100 or x.ndim < 3 or min(x.shape[1:3]) < 8:
        return
    if x.ndim > 4 or x.shape[3:] > (4,):
        return
    generator = np.random.default_rng(0)
    rows = generator.permutation(len(x))[:_MOST_PICTURES]
    step = storage.rows_per_block(x.shape[1:], 4)
    blocks = (storage.gather(x, rows[start : start + step]) for start in range(0, len(rows), step))
    small = np.concatenate([_thumbnails(block) for block in blocks])
    pool, probes = _unit_rows(small), small[:_PROBES]
    likeness = np.full((len(probes), len(pool)), -1, np.float32)
    for variant in _variants(probes):
        np.maximum(likeness, _unit_rows(variant) @ pool.T, out=likeness)
    np.fill_diagonal(likeness, -1)
    distances = np.sqrt(np.maximum(1 - likeness, 0))
    # The 60th nearest picture merely looks alike. If a source has more copies, the 400th does.
    ranks = [0, min(0.05, 60 / len(pool)), min(0.25, 400 / len(pool))]
    nearest, alike, far = np.quantile(distances, ranks, axis=1)
    if (share := np.mean(nearest < np.maximum(0.4 * alike, 0.2 * far))) > _LEAST_SHARE:
        yield (
            f"About {share:.0%} of the pictures have a near copy, as augmented pictures or a "
            "video's frames do. Their source loses ε for each, and the test figures would be far "
            "too good. Give each picture once, and augment it with Keras's Random layers in the "
            "model. Or make the source the unit of privacy with --group_column: for files, arrange "
            f"them as CLASS/SOURCE/IMAGE and give --group_column=folder. {_OR_DECLARE}"
        )


def _thumbnails(pictures: np.ndarray) -> np.ndarray:
    """Returns grey pictures of `_SIDE` pixels a side, each the mean of those that it covers."""
    grey = np.nan_to_num(pictures.reshape(*pictures.shape[:3], -1).mean(axis=3, dtype=np.float32))
    rows, columns = (
        np.asarray(Image.fromarray(np.eye(n, dtype=np.float32)).resize((n, _SIDE), Image.BOX))  # type: ignore[attr-defined]
        for n in grey.shape[1:]
    )
    return rows @ grey @ columns.T


def _variants(pictures: np.ndarray) -> Iterator[np.ndarray]:
    from scipy import ndimage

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
