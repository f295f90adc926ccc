"""ExampleGen: reads the data, splits it by a keyed hash, and reads the files beside it."""

import dataclasses
import functools
import itertools
import logging
import os
import secrets
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tfdpsc import files, fingerprints
from tfdpsc.components import keys
from tfdpsc.components.artifacts import HELD_OUT, Examples
from tfdpsc.components.component import StandardComponent
from tfdpsc.components.inputs import MemoryData, MemoryRecords, RecordFile
from tfdpsc.components.run import Job, Properties, Run
from tfdpsc.components.settings import HeldOut, PublicData, peel
from tfdpsc.data import findings, repeats, splits
from tfdpsc.data.readers.images import SHAPE_FACT
from tfdpsc.data.reading import read
from tfdpsc.data.records import Records, save_records
from tfdpsc.data.source import Fractions, Source
from tfdpsc.errors import InputError
from tfdpsc.privacy import sampling
from tfdpsc.privacy.randomness import Randomness, seed_for
from tfdpsc.privacy.settings import PrivacySettings
from tfdpsc.selection.population import Subgroups

_LOG = logging.getLogger(__name__)
# It rises when the reading or its checks change. Splits of an earlier edition serve only a training
# that is paid for. Public and made-up records are read at the first, which has no checks.
EDITION = 4
_COSTLY_UNLABELLED_SHARE = 0.1
_PATH_FLAGS = ("data", "test_data", "schema", "model", "public_data")


class ExampleGen(StandardComponent):
    """The reader of labelled data, which divides it into training, calibration and test splits.

        examples = ExampleGen(data="patients.csv", label="outcome").outputs["examples"]

    Args:
        data: Anything that `--data` takes.
        label: The column, array or feature with the classes.
        **options: The flags that read and split data, such as `classes`, `schema`, `group_column`,
            `test_data`, `calibration_data`, `calibration_fraction` and `public`.
    """

    OUTPUTS = {"examples": Examples}
    SETTINGS = (Source, Fractions, HeldOut, PublicData)

    def __init__(
        self,
        *,
        data: str | os.PathLike[str] | Source | MemoryData,
        label: str | None = None,
        **options: Any,
    ) -> None:
        if isinstance(data, str | os.PathLike):
            super().__init__(data=data, label=label, **options)
            data, self.options = peel(Source, self.options)
        elif isinstance(data, Source | MemoryData):
            super().__init__()
        else:
            raise InputError(
                f"ExampleGen(data=...) takes a path or a name, but got a {type(data).__name__}. "
                "Save the data to a file, or train on it with `tfdpsc.fit`."
            )
        self.data: Any = data
        self.held_out: MemoryRecords | RecordFile | None = None  # Calibration data from Python.
        self._test_in_examples: str | None = None

    def readings(self, run: Run) -> Iterator[Examples]:
        """Yields the stored splits of this data, and last the one for a new training.

        Other test or calibration files are no reason to train again, and nor is a new edition. So
        the caller stops at the first on which its training is paid for.
        """
        # A calibration file takes the place of the default fraction, which then goes to training.
        fractions = [run.settings.fractions]
        if run.settings.held_out.calibration_data and fractions[0].calibration_fraction is None:
            fractions.insert(0, dataclasses.replace(fractions[0], calibration_fraction=0.0))
        sources = [self.data]
        if isinstance(self.data, Source):
            earlier = run.last and run.last.flags.get("test_data")
            tests = {None, earlier if earlier and Path(earlier).exists() else None}
            tests.discard(self.data.test_data)
            sources += [dataclasses.replace(self.data, test_data=test) for test in tests]
        has_spent = bool(run.charged)
        if has_spent and isinstance(self.data, MemoryData) and (old := self.data.dataset.earlier()):
            sources.append(dataclasses.replace(self.data, dataset=old))
        ways = itertools.product(sources, fractions, range(EDITION, 0, -1))
        for data, shares, edition in ways if has_spent else ():
            if (plain := split(run, data, shares, edition)).is_done:
                self._remember(run, data)
                yield from (one for one in sized(run, plain, data, shares, edition) if one.is_done)
        self._remember(run, self.data)
        yield sized(run, split(run, self.data, fractions[0]), self.data, fractions[0])[0]

    def _remember(self, run: Run, data: Source | MemoryData) -> None:
        if isinstance(data, Source):
            model, public = run.settings.model.model, run.settings.public.public_data
            others = {"model": model, "public_data": public}
            run.flags = absolute(fingerprints.non_defaults(data) | others)
            self._test_in_examples = data.test_data

    def plan_files(self, run: Run) -> None:
        """Reads the test and calibration records that are given apart from the data."""
        data, settings = self.data, run.settings
        if isinstance(data, Source) and data.test_data not in (None, self._test_in_examples):
            run.own_test = _test_file(run, RecordFile(str(data.test_data), data))
        if self.held_out:
            run.held_out = _held_out(run, self.held_out)
        elif isinstance(data, Source) and (path := settings.held_out.calibration_data):
            if settings.fractions.calibration_fraction:
                _LOG.warning(
                    "With --calibration_data, nothing reads the --calibration_fraction held out."
                )
            run.held_out = _held_out(run, RecordFile(path, data))
        for examples in filter(None, (run.own_test, run.held_out)):
            examples.execution.finish()


def absolute(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the flags with each path that exists made absolute."""
    paths = {name: Path(flags[name]).expanduser() for name in _PATH_FLAGS if flags.get(name)}
    return {**flags, **{k: str(path.absolute()) for k, path in paths.items() if path.exists()}}


def declared_by(run: Run, is_separate: bool) -> tuple[str, ...]:
    """Returns the user's declarations, as `findings.DECLARATIONS` names them."""
    declared = {"separate": is_separate, "scaling": "scaling" in run.settings.public.public}
    return tuple(name for name in declared if declared[name])


def split(
    run: Run,
    data: Source | MemoryData,
    fractions: Fractions,
    edition: int = EDITION,
    picture_shape: tuple[int, ...] | None = None,
    privacy: PrivacySettings | None = None,
) -> Examples:
    """Plans the reading of data, and the division of its units into the three splits.

    N counts every unit. A row with no label is in no split, and so contributes nothing.

    For replace-one adjacency a secret permutation places the units: a hash of the content would
    move a replaced unit to another split. Batches of a fixed size need a split of a fixed size, so
    unlabelled units then keep their places, with a weight of zero.
    """
    privacy = privacy or run.settings.privacy
    by_rank, seed = privacy.replace_one, privacy.insecure_seed
    declarations = declared_by(run, data.is_separate) if edition > 2 else ()

    def make(job: Job) -> Properties:
        folder = job.folders["examples"]
        if isinstance(data, Source):
            dataset = read(data, scratch=run.root, picture_shape=picture_shape)
        else:
            dataset = data.dataset
        if edition == EDITION:
            findings.require_none(findings.of_dataset(dataset, declarations))
        records = dataset.records
        num_units = splits.count_units(records) + dataset.left_out
        _warn_of_unlabelled(records, num_units)
        is_table = dataset.declared.kind == "table"
        edges = fractions.edges(num_units, dataset.test is not None, is_table)
        key = Randomness(seed_for(seed, "split")).key()
        if by_rank:
            records = splits.with_blank_units(records, dataset.left_out)
            positions = sampling.ranked_positions(num_units, key)[splits.unit_index(records)]
        else:
            positions = splits.unit_positions(records, key)
        save_splits(records, records.has_label | by_rank, positions, edges, key, folder)
        if dataset.test is not None:
            save_all(dataset.test, folder / "Split-test")
        properties = {
            "notes_charges": True,
            "edition": edition,
            "num_units": num_units,
            "unit": "record" if records.groups is None else "person",
            "partition": secrets.token_hex(16),
            "edges": edges,
            "declared": dataset.declared.to_json(),
            "public_facts": [*dataset.public_facts, *map(findings.DECLARATIONS.get, declarations)],
            "declarations": declarations,
        }
        return {"examples": properties}

    return run.cached(
        keys.READING,
        make,
        data=data,
        fractions=fractions,
        insecure_seed=seed,
        by_rank=by_rank,
        edition=edition,
        picture_shape=picture_shape,
        declarations=declarations,
    )


def sized(
    run: Run,
    plain: Examples,
    data: Source | MemoryData,
    fractions: Fractions,
    edition: int = EDITION,
    privacy: PrivacySettings | None = None,
) -> list[Examples]:
    """Lists the readings that the run's model can train on. The first is for a new training.

    Only the data itself tells whether it holds pictures, so it is read once at its own size, and
    then at the model's. A backbone resizes whatever it gets, and so can use either.
    """
    model = run.source
    is_built_in = model.keras_model is None and model.choice.source() == "built_in"
    is_sized = not isinstance(data, Source) or data.image_size
    if is_built_in or is_sized or SHAPE_FACT not in plain["public_facts"]:
        return [plain]
    shape = tuple(plain.declared().input_shape)

    def make(job: Job) -> Properties:
        from tfdpsc.models.build import picture_shape

        return {"description": {"shape": picture_shape(model.choice, model.keras_model, shape)}}

    wanted = tuple(run.cached(keys.PICTURE_SHAPE, make, model=model, shape=shape)["shape"])
    if wanted == shape:
        return [plain]
    resized = split(run, data, fractions, edition, wanted, privacy)
    return [resized, plain] if model.choice.is_backbone else [resized]


def _held_out(run: Run, source: MemoryRecords | RecordFile) -> Examples:
    """Plans calibration records that the user has kept apart from the training data.

    Rows from Python that are stored already serve again, unless their subgroups differ.
    """
    training = run.examples

    def make(job: Job) -> Properties:
        relation = f"shares no {training['unit']} with the training data"
        facts = [f"the size of the held-out calibration set, and that it {relation}"]
        declarations = {*training["declarations"], *["separate"] * source.is_separate}
        records, left_out = source.read(training.declared(), run.root)
        if isinstance(source, RecordFile):
            facts.append("the form of the held-out file, such as its encoding and separator")
        require_same_unit(records, training["unit"])
        if not records.has_label.any():
            raise InputError("The held-out data has no labels. Add one for each record.")
        findings.require_none(findings.of_records(records, training.declared(), declarations))
        if records.groups is None and "separate" not in declarations:
            findings.require_none(repeats.people_in_both(records, training.identifiers))
        save_all(records, job.folders["examples"] / "Split-calibration")
        properties = {
            "num_units": splits.count_units(records) + left_out,
            "unit": training["unit"],
            "partition": training["partition"],
            "edges": {"calibration": HELD_OUT},
            "notes_charges": True,
            "public_facts": [*facts, *map(findings.DECLARATIONS.get, sorted(declarations))],
        }
        return {"examples": properties}

    plan = functools.partial(run.cached, keys.HELD_OUT, make, training_examples=training)
    if isinstance(source, RecordFile):
        return plan(held_out=source)
    same, by = plan(held_out=source, is_separate=source.is_separate), run.settings.target.certify_by
    column = Subgroups.parse(by, run.schema.schema).column if by else None
    if column in source.records.dropped:
        new = dataclasses.replace(source, column=column)
        stored = dataclasses.replace(new, records=same.split("calibration"))
        if new.fingerprint() != stored.fingerprint():
            return plan(held_out=new, is_separate=source.is_separate)
    return same


def _test_file(run: Run, file: RecordFile) -> Examples:
    """Plans test records for a model that was trained without them."""
    training = run.examples

    def make(job: Job) -> Properties:
        records, left_out = file.read(training.declared(), run.root)
        save_all(records, job.folders["examples"] / "Split-test")
        size, edges = splits.count_units(records) + left_out, {"test": (1.0, 1.0)}
        inherited = {name: training[name] for name in ("unit", "partition")}
        return {"examples": {"num_units": size, "edges": edges, **inherited}}

    return run.cached(keys.TEST_FILE, make, training_examples=training, test=file)


def require_same_unit(records: Records, unit: str) -> None:
    if (records.groups is not None) != (unit == "person"):
        raise InputError(
            f"The model protects one {unit} at a time, in all its data. Give --group_column for "
            "both the training and the later data, or for neither."
        )


def save_splits(
    records: Records,
    is_kept: np.ndarray,
    positions: np.ndarray,
    edges: Mapping[str, tuple[float, float]],
    key: bytes,
    folder: Path,
) -> None:
    """Writes what `Examples` reads: the kept rows by split, their people's hashes and the key."""
    np.save(folder / "identifiers.npy", repeats.identifiers(records))
    files.write_json(folder / "key.json", {"key": key.hex()}, files.OWNER_ONLY)
    for name, (low, high) in edges.items():
        rows = is_kept & (low <= positions) & (positions < high)
        save_records(records, rows, folder / f"Split-{name}")
        if name == "train":
            np.save(folder / "train_positions.npy", positions[rows])


def save_all(records: Records, folder: Path) -> None:
    save_records(records, np.arange(len(records)), folder)


def _warn_of_unlabelled(records: Records, num_units: int) -> None:
    labelled = records.has_label
    count = labelled.sum() if records.groups is None else len(set(records.groups[labelled]))
    if count < (1 - _COSTLY_UNLABELLED_SHARE) * num_units:
        _LOG.warning(
            "%d of the %d %s have no label. They count in N and take up places in each batch, "
            "which costs accuracy. Remove them from the data, or label them.",
            *(num_units - count, num_units, "records" if records.groups is None else "people"),
        )
