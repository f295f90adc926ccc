"""A damaged file in a finished folder is named, or does no harm."""

import random
import shutil
from pathlib import Path

import pytest

from tests.support import save_blobs
from tfdpsc import files
from tfdpsc.launch.main import main

pytestmark = [pytest.mark.unchecked, pytest.mark.slow]

OF_THE_RUN = (
    "run --output_dir=out --data=blobs.npz --steps=4 --num_checkpoints=2",
    "export --output_dir=out",
    "budget --output_dir=out",
)
OF_THE_VERSION = (
    "predict --output_dir=out --data=blobs.npz",
    "assess --output_dir=out --data=blobs.npz",
    "verify --model_dir=out/serving/1",
)


def damaged(content, generator):
    place = generator.randrange(len(content))
    # A digit that becomes another leaves JSON well formed, and so is the hardest to notice.
    place = next((i for i in range(place, len(content)) if content[i] in b"0123456789"), place)
    yield "cut", content[: len(content) // 2]
    yield "emptied", b""
    yield f"byte {place}", content[:place] + bytes([content[place] ^ 1]) + content[place + 1 :]


def paid_and_pushed():
    tree = files.hash_tree(Path("out"))
    return {k: v for k, v in tree.items() if k.startswith(("serving/", "ledger", "pipeline/Tr"))}


def test_each_file_is_damaged_in_turn(tmp_path, monkeypatch, capsys):
    def outcome(command):
        status = main(command.split())
        return status, *capsys.readouterr()

    monkeypatch.chdir(tmp_path)
    save_blobs("blobs.npz")
    outcome(OF_THE_RUN[0])
    expected = {command: outcome(command) for command in (*OF_THE_RUN, *OF_THE_VERSION)}
    assert {status for status, *_ in expected.values()} == {0}
    shutil.copytree("out", "sound")
    generator, faults = random.Random(0), []
    for path in sorted(p for p in Path("out").rglob("*") if p.is_file() and p.stat().st_size):
        for how, content in damaged(path.read_bytes(), generator):
            path.write_bytes(content)
            before = paid_and_pushed()
            # To save time, `run` is joined by one other command, of those that read such a file.
            others = OF_THE_VERSION if path.parts[1] == "serving" else OF_THE_RUN[1:]
            for command in (OF_THE_RUN[0], generator.choice(others)):
                try:
                    status, printed, said = outcome(command)
                except Exception as error:
                    status, printed, said = None, "", repr(error)
                is_named = status in (2, 3) and path.name in printed + said
                if not (is_named or (status, printed) == expected[command][:2]):
                    faults.append(f"{path}, {how}: {command[:7]} gave {status}: {said[-200:]}")
            if paid_and_pushed() != before:
                faults.append(f"{path}, {how}: spent or pushed")
            shutil.rmtree("out")
            shutil.copytree("sound", "out")
    assert not faults, "\n".join(faults)

    # A new rule reads what a rerun does not, and a damaged version is pushed again once deleted.
    release, graph = next(Path("out").rglob("release.json")), Path("out/serving/1/saved_model.pb")
    for path in (release, graph):
        path.write_bytes(list(damaged(path.read_bytes(), generator))[-1][1])
    assert f"{release} is damaged" in outcome("export --output_dir=out --target_coverage=0.5")[2]
    shutil.copy("sound" / release.relative_to("out"), release)
    assert "delete out/serving/1 and export" in outcome(OF_THE_VERSION[0])[2]
    shutil.rmtree("out/serving/1")
    export = Path("out/pipeline/Exporter/export/1")
    next(export.rglob("saved_model.pb")).write_bytes(b"")
    assert f"delete {export} and export" in outcome(OF_THE_RUN[1])[2]
    shutil.rmtree(export)
    assert outcome(OF_THE_RUN[1])[0] == 0
    assert outcome(OF_THE_VERSION[0]) == expected[OF_THE_VERSION[0]]
