import concurrent.futures
import errno
import shutil
import threading

import pytest
from google.protobuf import text_format
from tensorflow_serving.config import model_server_config_pb2

from tests.serving.exports import sealed
from tfdpsc.errors import InputError
from tfdpsc.serving import versions


@pytest.fixture
def model(tmp_path):
    def make(content):
        folder = tmp_path / f"export-{content}"
        (folder / "variables").mkdir(parents=True, exist_ok=True)
        (folder / "variables/data").write_text(content)
        return sealed(folder)

    return make


def contents(base):
    return {p.name: (p / "variables/data").read_text() for p in versions.list_versions(base)}


def test_versions_count_up_and_the_newest_is_not_pushed_twice(model, tmp_path):
    base = tmp_path / "serving"
    assert [versions.push(model(c), base).name for c in "aaba"] == ["1", "1", "2", "3"]
    (base / "4").write_text("a file in the way")
    assert versions.push(model("c"), base).name == "5"
    assert contents(base) == {"1": "a", "2": "b", "3": "a", "5": "c"}


def test_a_damaged_export_is_never_pushed(model, tmp_path):
    (model("a") / "variables/data").write_text("b")
    with pytest.raises(InputError, match="variables/data"):
        versions.push(tmp_path / "export-a", tmp_path / "serving")
    assert not (tmp_path / "serving").exists()


def test_the_config_parses_and_a_rollback_in_it_survives_a_push(model, tmp_path):
    base = tmp_path / "serving"
    versions.push(model("a"), base)
    path = base / "models.config"

    def entry():
        parsed = text_format.Parse(path.read_text(), model_server_config_pb2.ModelServerConfig())
        return parsed.model_config_list.config[0]

    assert (entry().name, entry().base_path) == ("tfdpsc", "/models/tfdpsc")
    assert "max_batch_size" in (base / "batching.config").read_text()
    pinned = path.read_text().replace("latest { num_versions: 1 }", "specific { versions: 1 }")
    path.write_text(pinned)
    versions.push(model("b"), base)
    assert entry().model_version_policy.specific.versions == [1]


def test_a_killed_push_is_cleared_and_a_live_one_is_not(model, tmp_path, monkeypatch):
    base, copy = tmp_path / "serving", shutil.copyfile
    (base / ".staging-dead/variables").mkdir(parents=True)
    is_copying, may_finish = threading.Event(), threading.Event()

    def slow_copy(source, target):
        copy(source, target)
        if source.read_text() == "a":
            is_copying.set()
            may_finish.wait(30)

    monkeypatch.setattr(shutil, "copyfile", slow_copy)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        first = pool.submit(versions.push, model("a"), base)
        assert is_copying.wait(30)
        second = pool.submit(versions.push, model("b"), base)
        concurrent.futures.wait([second], timeout=0.3)
        visible = contents(base)
        may_finish.set()
        assert (first.result().name, second.result().name, visible) == ("1", "2", {})
    assert contents(base) == {"1": "a", "2": "b"} and not list(base.glob(".staging*"))


def test_a_full_disk_leaves_no_version_and_keeps_its_errno(model, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(shutil, "copyfile", full)
    with pytest.raises(OSError) as caught:
        versions.push(model("a"), tmp_path / "serving")
    assert caught.value.errno == errno.ENOSPC
    assert not [path for path in (tmp_path / "serving").iterdir() if path.is_dir()]
