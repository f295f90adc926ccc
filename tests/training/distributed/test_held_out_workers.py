import numpy as np
import pytest

from tests.support import blobs
from tests.training.distributed.test_workers import pair, require_equal_replicas  # noqa: F401


@pytest.mark.slow
def test_workers_need_no_calibration_data_and_skip_blanks(pair, tmp_path):  # noqa: F811
    x, y = blobs(500)
    y = np.where(np.arange(500) % 4, y, np.nan)
    np.savez(tmp_path / "d.npz", x=x[:400], y=y[:400])
    np.savez(tmp_path / "c.npz", x=x[400:], y=y[400:])
    flags = {"data": tmp_path / "d.npz", "classes": "0,1,2", "test_fraction": 0, "steps": 3}
    flags |= {"calibration_data": tmp_path / "c.npz"}
    assert pair.train(tmp_path, flags, {"calibration_data": "elsewhere.npz"})[0] == [0, 0]
    assert sum(require_equal_replicas(tmp_path)) == 300
