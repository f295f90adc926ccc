"""Finds people with several rows, whom a guarantee for each record would not protect."""

import collections
import re
from collections.abc import Iterator

import numpy as np

from tfdpsc.data.cell_array import CellArray
from tfdpsc.data.checks.columns import codes_of, columns_of, sampled
from tfdpsc.data.records import Declared, Records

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


def repeated_people(records: Records, declared: Declared) -> Iterator[str]:
    """Finds a column, a folder or a file name that seems to name people who repeat."""
    yield from _in_file_names(records)
    sample = sampled(records, _MOST_ROWS)
    columns = columns_of(sample, declared)
    if not columns:
        return
    assert sample.labels is not None
    others = {**columns, "the label": CellArray.of(sample.labels)}
    agreement = _Agreement(others)
    # A name is evidence enough for even one repeat, which a sample could miss.
    whole = {**(records.x if isinstance(records.x, dict) else columns), **records.dropped}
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
        counts = np.bincount(codes_of(column[~column.is_missing()]))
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
        self._codes = np.column_stack([codes_of(column) for column in columns.values()])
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
    found = (_PERSON_IN_FILE_NAME.search(name) for name in records.names)
    named = collections.Counter(match[0] for match in found if match)
    for counts, fewest in ((named, 2), (folders, _FEWEST_PEOPLE)):
        if len(counts) >= fewest and (most := counts.most_common(1)[0])[1] > 1:
            yield (
                f"The pictures' paths seem to name people who repeat: {most[0]!r} has {most[1]:,}. "
                "Such a person loses many times ε. Arrange them as CLASS/PERSON/IMAGE and give "
                f"--group_column=folder, or name each one's person in a labels file, {_CURE}."
            )
            return
