"""Refuses, before any spend, a class or a subgroup that is too small for its target.

It reads the exact records. So it speaks to their owner only, and changes nothing.
"""

import logging

import numpy as np

from tfdpsc.data import splits
from tfdpsc.data.records import Records
from tfdpsc.data.schema import Schema
from tfdpsc.errors import UnmetError
from tfdpsc.selection import claims, lead_counts
from tfdpsc.selection.settings import Target
from tfdpsc.selection.subgroups import Subgroups

_LOG = logging.getLogger(__name__)
_MOST_NAMED = 5


def require_enough(target: Target, records: Records, schema: Schema, noise: float) -> None:
    """Refuses a target that even a model without errors would often fail to certify.

    Args:
        records: The calibration split.
        noise: The release's noise multiplier.

    Raises:
        InputError: The target names an unknown class or column.
        UnmetError: With the classes and subgroups that are too small, and the records they need.
    """
    count = len(schema.classes)
    noises = {name: noise / s**0.5 for name, s in lead_counts.shares(target, count).items()}
    wanted = claims.claims_of(target, schema.classes, noises)
    subgroups = Subgroups.parse(target.certify_by, schema) if target.certify_by else None
    sizes = _sizes(records.take(records.has_label), schema, subgroups)
    beta = (1 - target.confidence) / len(wanted)
    places, betas = [""], [beta]
    if subgroups:
        places = [f' in the subgroup "{name}" of {subgroups.column}' for name in subgroups.names]
        betas = claims.subgroup_betas(beta, len(places))
        layout = wanted[0].layout
        empty = np.zeros((lead_counts.num_rows(layout, count), 0))
        floor = claims.least_seen(lead_counts.LeadCounts(empty, noises[layout]))
        if (others := sizes[-1].sum()) < floor / 2:
            sizes = sizes[:-1]
            if others:
                _LOG.warning(
                    "About %.0f calibration records are in no subgroup of %s. They are too few to "
                    "see through the noise, so such inputs get no certificate.",
                    *(others, subgroups.column),
                )
    lacks = []
    for claim in wanted:
        needs = {b: claim.units_needed(noises[claim.layout], b) for b in set(betas)}
        for place, level, row in zip(places, betas, sizes, strict=False):
            size = row.sum() if claim.index is None else row[claim.index]
            if size < needs[level]:
                what = f"{claim.described(schema.classes)}{place}"
                text = f"{what} needs about {needs[level]:,} and has {size:,.0f}"
                lacks.append((size / needs[level], text))
    if lacks:
        named = [text for _, text in sorted(lacks)[:_MOST_NAMED]]
        named += [f"and {len(lacks) - len(named)} more"] if lacks[len(named) :] else []
        cures = ["raise --calibration_fraction or --epsilon"]
        cures += ["name fewer classes"] if len(wanted) > 2 else []
        if subgroups:
            cures.append("list fewer subgroups in --certify_by, so that the rest count as one")
        raise UnmetError(
            f"There are too few calibration records at confidence {target.confidence:g}, even for "
            f"a model that makes no errors: {'; '.join(named)}. Loosen the target, or "
            f"{', or '.join(cures)}."
        )


def _sizes(records: Records, schema: Schema, subgroups: Subgroups | None) -> np.ndarray:
    """Returns the expected units by subgroup and class, when each person gives one random row."""
    assert records.labels is not None
    units = np.arange(len(records)) if records.groups is None else splits.unit_index(records)
    places = subgroups.indices(records, schema) if subgroups else np.zeros(len(records), int)
    # The last column takes the labels outside the classes.
    sizes = np.zeros((len(subgroups.names) if subgroups else 1, len(schema.classes) + 1))
    np.add.at(sizes, (places, schema.label_indices(records.labels)), 1 / np.bincount(units)[units])
    return sizes
