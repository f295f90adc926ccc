"""Ways in which data might be read without, or twice for, one charge."""

import numpy as np
import pytest

import tfdpsc
from tests.support import blobs, dense, executions, spends, units_of
from tfdpsc.components.orchestration.component import Job
from tfdpsc.privacy.histograms import GaussianBudget
from tfdpsc.privacy.randomness import Randomness
from tfdpsc.selection.methods.cross_entropy import CrossEntropy
from tfdpsc.training.clipping.engines import make_engine

QUICK = {"steps": 3, "num_checkpoints": 1, "classes": [0, 1, 2]}


def test_public_calibration_data_never_makes_the_private_split_public(tmp_path):
    fitted = tfdpsc.fit(None, *blobs(), **QUICK, calibration_fraction=0.3, output_dir=tmp_path)
    fitted.calibrate(*blobs(50, seed=1), public=True).calibrate(target_coverage=0.5, public=True)
    assert (executions(tmp_path, "Calibrator"), spends(tmp_path)) == (1, ["training"])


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


def test_a_few_training_rows_among_the_held_out_ones_are_refused():
    (x, y), (new_x, new_y) = blobs(3000), blobs(600, seed=1)
    with pytest.raises(tfdpsc.InputError, match="repeats the training data"):
        tfdpsc.fit(None, x, y, **QUICK).calibrate(np.r_[new_x, x[:10]], np.r_[new_y, y[:10]])


def test_a_release_that_a_copy_of_the_folder_finished_first_is_dropped(tmp_path, monkeypatch):
    release_once = Job.release_once

    def overtaken(job, path, release):
        release_once(job, path, lambda: job.advance(0, 1) or release())

    monkeypatch.setattr(Job, "release_once", overtaken)
    with pytest.raises(tfdpsc.UnmetError, match="Another process"):
        tfdpsc.fit(None, *blobs(), output_dir=tmp_path)
    assert not list(tmp_path.rglob("schema.json"))


def test_an_unlabelled_units_norm_shows_no_other_record():
    x, objective = np.r_[[[np.nan] * 6], blobs(3)[0]], CrossEntropy(3)
    units = units_of(x, [0, -1, -1, 1])
    engine = make_engine("auto", dense(6, 3), objective.loss, 1.0, rows_per_unit=1, target_width=1)
    batch = units.batch(np.arange(1, 4), objective, 0.0, Randomness())
    norms = engine.clipped_sum(units.features, batch).norms
    assert norms[:2].tolist() == [0, 0] and norms[2] > 0
