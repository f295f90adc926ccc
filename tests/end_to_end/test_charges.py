"""Ways in which data might be read without, or twice for, one charge."""

import dataclasses

import numpy as np
import pandas as pd
import pytest

import tfdpsc
from tests.support import blobs, dense, executions, spends, units_of
from tfdpsc.data.noisy_schema import exact_schema
from tfdpsc.data.reading import read
from tfdpsc.data.source import InMemory
from tfdpsc.models.build import build_network
from tfdpsc.models.settings import ModelChoice
from tfdpsc.privacy import budget
from tfdpsc.privacy.charge import Charge
from tfdpsc.privacy.events import Part, Plan, Spend
from tfdpsc.privacy.histograms import GaussianBudget
from tfdpsc.privacy.ledger import Account, Entry, Terms
from tfdpsc.privacy.randomness import Randomness
from tfdpsc.selection.losses import CrossEntropy
from tfdpsc.training.clipping.engines import make_engine
from tfdpsc.training.clipping.unit_loss import UnitLoss

pytestmark = pytest.mark.unchecked

QUICK = {"steps": 3, "num_checkpoints": 1, "classes": [0, 1, 2]}


@pytest.mark.slow
def test_public_calibration_data_never_makes_the_private_split_public(tmp_path):
    fitted = tfdpsc.fit(None, *blobs(), **QUICK, calibration_fraction=0.3, output_dir=tmp_path)
    fitted.calibrate(*blobs(50, seed=1), public=True).calibrate(target_coverage=0.5, public=True)
    assert (executions(tmp_path, "Calibrator"), spends(tmp_path)) == (1, ["training"])


@pytest.mark.slow
def test_records_and_people_have_no_common_total(tmp_path):
    tfdpsc.fit(None, *blobs(), **QUICK, output_dir=tmp_path)
    with pytest.raises(tfdpsc.InputError, match="protect a person"):
        tfdpsc.fit(None, *blobs(), **QUICK, groups=np.arange(600) // 10, output_dir=tmp_path)
    assert spends(tmp_path) == ["training"]


def test_a_failed_discovery_is_not_drawn_again(tmp_path, monkeypatch):
    draws, noisy = [], GaussianBudget.noisy

    def counted(budget, values, share, *others):
        draws.extend([share] if budget.stddev(share) else [])
        return noisy(budget, values, share, *others)

    monkeypatch.setattr(GaussianBudget, "noisy", counted)
    counts = []
    for _ in range(2):
        with pytest.raises(tfdpsc.InputError, match="Fewer than two"):
            tfdpsc.fit(None, blobs(8)[0], [*"abababab"], epsilon=0.5, output_dir=tmp_path)
        counts.append(len(draws))
    assert 0 < counts[0] == counts[1] and spends(tmp_path) == ["schema discovery"]


@pytest.mark.slow
def test_a_few_training_rows_among_the_held_out_ones_are_refused():
    (x, y), (new_x, new_y) = blobs(3000), blobs(600, seed=1)
    with pytest.raises(tfdpsc.InputError, match="repeats the training data"):
        tfdpsc.fit(None, x, y, **QUICK).calibrate(np.r_[new_x, x[:10]], np.r_[new_y, y[:10]])


def test_a_release_that_a_copy_of_the_folder_finished_first_is_dropped(tmp_path, monkeypatch):
    release_once = Charge.release_once

    def overtaken(charge, path, release):
        release_once(charge, path, lambda: charge.meter.advance(0, 1) or release())

    monkeypatch.setattr(Charge, "release_once", overtaken)
    with pytest.raises(tfdpsc.UnmetError, match="Another process"):
        tfdpsc.fit(None, *blobs(), output_dir=tmp_path)
    assert not list(tmp_path.rglob("schema.json"))


def test_an_unlabelled_units_norm_shows_no_other_record():
    x, objective = np.r_[[[np.nan] * 6], blobs(3)[0]], CrossEntropy(3)
    units = units_of(x, [0, -1, -1, 1])
    engine = make_engine("auto", UnitLoss(dense(6, 3), objective.loss, 1, 1), 1.0, 3)
    batch = units.batch(np.arange(1, 4), objective, 0.0, Randomness())
    norms = engine.clipped_sum(units.features, batch).fetch()[1]
    assert norms[:2] == pytest.approx([0, 0]) and norms[2] > 0.1


@pytest.mark.parametrize(
    "less",
    [{"noise_multiplier": 1.0}, {"sampling_prob": 0.2}, {"steps": 11}, {"sampling": "shuffle"}],
    ids=str,
)
def test_noise_comes_only_from_what_the_ledger_holds(tmp_path, less):
    plan, account = Plan(0.1, 10, 1.0, 2.0, 50.0), Account(tmp_path)
    with pytest.raises(tfdpsc.UnmetError):
        account.begin("run", plan)
    account.reserve([Entry("run", Spend("training", plan.event, Part("key", 0, 0.5)))], Terms(1e-5))
    assert account.begin("run", plan).part == Part("key", 0, 0.5)
    with pytest.raises(ValueError, match="was charged"):
        account.begin("run", dataclasses.replace(plan, **less))
    with pytest.raises(ValueError, match="was charged"):
        account.begin("run", plan, seed="0")


def test_a_planner_that_overspends_is_stopped_before_any_spend(tmp_path, monkeypatch):
    monkeypatch.setattr(budget, "calibrate_noise", lambda *_: 0.9)
    with pytest.raises(tfdpsc.UnmetError, match="above its target"):
        tfdpsc.fit(None, *blobs(), **QUICK, epsilon=1, output_dir=tmp_path)
    assert spends(tmp_path) == []


def test_a_model_on_an_exact_schema_cannot_be_saved(tmp_path):
    frame = pd.DataFrame({"town": ["secret", "bern"] * 9, "y": ["a", "b"] * 9})
    dataset = read(InMemory(frame, "y"))
    network = build_network(ModelChoice(), exact_schema(dataset.records, dataset.declared, 18))
    with pytest.raises(TypeError, match="never be stored"):
        network.save(tmp_path)
