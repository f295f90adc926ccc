"""What the noisy release shows of a model's use, and certificates measured in their subgroups."""

import dataclasses

import numpy as np
import pytest

from tests.evaluation.samples import CLASSES, answering
from tests.selection import worlds
from tfdpsc.data.records import Records
from tfdpsc.data.schema import Column, Schema
from tfdpsc.evaluation import measurement
from tfdpsc.privacy.report_text import certificate
from tfdpsc.selection import choice
from tfdpsc.selection.population import Subgroups
from tfdpsc.selection.rules import Decision
from tfdpsc.selection.settings import Target

RARE = -2.8 + 1.2 * worlds.NORMAL
EVEN = 2 * worlds.NORMAL
BY_CLASS = {"rule": "rule_in", "class_thresholds": [3.2, -1.8]}


@pytest.mark.parametrize(
    "world, rule, expected",
    [
        (worlds.binary(EVEN), {}, []),
        (worlds.binary(RARE), BY_CLASS, []),
        (worlds.binary(RARE), {}, ["not clearly better", "never answers 'c1'"]),
        (worlds.binary(EVEN / 50, 0 * EVEN), {}, ["not clearly better"]),
        (worlds.binary(RARE), {**BY_CLASS, "recalibration": [1, 3]}, ["worse than a constant"]),
    ],
)
def test_the_release_of_two_classes_tells_the_useful_from_the_useless(world, rule, expected):
    decision = Decision("sr", "sr", 0.5, 0.8, None, None, 0.8, 0.9, 0.01, [], **rule)
    found = [
        measurement.noisy_warnings(world.release(Target(), 6000, 4.0, s), decision, 2)
        for s in range(20)
    ]
    assert [bool(own) for own in found] == [bool(expected)] * 20
    for words in expected:
        assert np.mean([words in " ".join(own) for own in found]) > 0.6


@pytest.mark.parametrize("is_guess", [False, True])
@pytest.mark.parametrize("classes, has_leads", [(4, True), (4, False), (2, False)])
def test_a_release_without_skill_or_leads_still_shows_a_guess(classes, has_leads, is_guess):
    world = worlds.many(classes, 2.0)
    if is_guess:
        world = dataclasses.replace(world, chances=np.full_like(world.chances, 1 / classes))
    release = world.whole_release(Target(), 3000, 2.0, 0)
    if not has_leads:  # As the first version stored it.
        release = dataclasses.replace(release, layouts={}, classes=())
    found = measurement.noisy_warnings(release, choice.choose(release, Target(), ["sr"]), classes)
    assert ["not clearly better" in warning for warning in found] == [True] * is_guess


@pytest.mark.parametrize(
    "cells, division",
    [
        (["-5", "40", "72", ""], {"cuts": [2.5, 60]}),
        (["f", "1 year", "under 5", "x"], {"values": ["F", "1 year", "under 5"]}),
    ],
)
def test_a_certificate_is_measured_in_its_subgroup(cells, division):
    subgroups = {"column": "g", **division}
    names = Subgroups(**subgroups).names
    schema = Schema("table", CLASSES, columns=(Column("g", "g", "number", knots=(0.0, 1.0)),))
    promises = [certificate("risk", 0.15, None, {"column": "g", "value": name}) for name in names]
    decision = Decision(
        "sr", "sr", 0.5, None, 0.15, 0.95, 0.8, 0.9, 0.01, promises, subgroups=subgroups
    )
    labels = np.arange(400) % 2
    is_wrong = np.arange(400) % 100 < np.repeat([0, 10, 40, 20], 100)
    outcomes = answering(labels, labels ^ is_wrong)

    def measured(column):
        records = Records(
            {column: np.repeat(cells, 100).tolist()}, np.array(CLASSES, object)[labels]
        )
        return measurement.measure(outcomes, records, schema, decision, "record", (), "Here")

    checks = measured("g")["test"]["certificates"]
    assert [check["measured"] for check in checks] == [0, 0.1, 0.4, 0.2]
    assert [check["contradicted"] for check in checks] == [False, False, True, False]
    assert "no certificate could be tested" in measured("h")["warnings"][-1]
