"""Finds records that were made from other records, each of which multiplies its source's effect."""

import itertools
from collections.abc import Iterator

import numpy as np
from PIL import Image

from tfdpsc.data import memmap, splits
from tfdpsc.data.checks.columns import columns_of, sampled, values_of
from tfdpsc.data.records import Declared, Records

_PROBES = 128  # How many records are compared with all the others.
_LEAST_SHARE = 0.2
_SHORTEST_LONG_TEXT = 25
_SIDE, _MOST_PICTURES = 16, 20_000
_REBALANCE = "For more passes raise --epochs, and for a rare class give --class_weights=balanced"
_OR_DECLARE = "If each is truly a different person's, declare that with --group_column=none."


def equal_rows(records: Records) -> Iterator[str]:
    """Finds a class with far more equal rows than the variety of the data explains.

    Where different people have equal rows by chance, still more have rows that differ in just one
    value. Copies have no such neighbours.
    """
    assert records.labels is not None
    _, distinct, counts = np.unique(
        splits.row_digests(records).view("S32"), return_index=True, return_counts=True
    )
    repeats = distinct[counts > 1]
    for label in sorted(set(records.labels[repeats]) - {""}):
        own = counts[records.labels[distinct] == label]
        share, error = np.mean(own > 1), 1.5 / np.sqrt(len(own))
        is_multiple = len(own) >= 20 and np.gcd.reduce(own) > 1
        probes = np.flatnonzero((counts > 1) & (records.labels[distinct] == label))
        if is_multiple or (
            share > _LEAST_SHARE + error
            and share > _LEAST_SHARE + error + _share_with_neighbours(records, distinct, probes)
        ):
            yield (
                f"The {own.sum():,} records of class {label!r} are copies of {len(own):,}, as "
                "`repeat` or oversampling makes them. A record loses ε for each copy. Give each "
                f"record once. {_REBALANCE}. {_OR_DECLARE}"
            )
            return


def _share_with_neighbours(records: Records, distinct: np.ndarray, probes: np.ndarray) -> float:
    """Returns the share of `distinct[probes]` from which another row differs in one value."""
    values = values_of(records, distinct)
    # One category that is spread over indicator columns changes two of them.
    weights = np.where(((values == values.min(0)) | (values == values.max(0))).all(0), 0.5, 1.0)
    if isinstance(records.x, dict):  # Two long texts are not one step apart.
        lengths = [
            np.median([len(cell) for cell in c[distinct[:1000]]]) for c in records.x.values()
        ]
        weights[(np.array(lengths) >= _SHORTEST_LONG_TEXT) & (values.max(0) > len(values) / 2)] = 2
    most = np.clip(2**30 // values.size, 16, _PROBES)
    found = []
    for row in values[np.random.default_rng(0).permutation(probes)[:most]]:
        steps = np.concatenate([(block != row) @ weights for block in memmap.blocks_of(values)])
        found.append(((steps > 0) & (steps <= 1)).any())
    return float(np.mean(found))


def interpolated_rows(records: Records, declared: Declared) -> Iterator[str]:
    """Finds a class whose rows lie exactly between two of their neighbours, as SMOTE's do."""
    sample = sampled(records, _MOST_PICTURES)
    assert sample.labels is not None
    columns = [np.nan_to_num(c.numbers()) for c in columns_of(sample, declared).values()]
    # Whole numbers, and steps on a coarse scale, fall in line by chance.
    columns = [c / c.std() for c in columns if len(np.unique(c)) > len(c) / 4 and (c % 1).any()]
    if len(columns) < 3:
        return
    x = np.column_stack(columns[:32])
    for label in sorted(set(sample.labels))[:20]:
        own, between = x[sample.labels == label], []
        for row in own[: _PROBES // 4] if len(own) >= 50 else ():
            gaps = own - row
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
    step = memmap.rows_per_block(x.shape[1:], 4)
    blocks = (memmap.gather(x, rows[start : start + step]) for start in range(0, len(rows), step))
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
