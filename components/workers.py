"""The chief and the other workers of a cluster.

All first compare their flags and data. The chief then sends an assignment for each model that is
still to train, and at last dismisses the others. They need no disk in common with it.
"""

import contextlib
import dataclasses
import functools
import hashlib
import io
import json
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

import tfdpsc
from tfdpsc import upgrade
from tfdpsc.components.settings import Settings
from tfdpsc.data import splits
from tfdpsc.data.reading import read
from tfdpsc.data.records import Records
from tfdpsc.data.schema import Schema
from tfdpsc.data.source import Source
from tfdpsc.data.spelling import Spelling
from tfdpsc.errors import InputError, UnmetError
from tfdpsc.privacy import sampling
from tfdpsc.privacy.charge import Reason, free
from tfdpsc.privacy.events import Part, Plan
from tfdpsc.privacy.randomness import Randomness, seed_for
from tfdpsc.training.checkpoints import (
    Checkpoint,
    CheckpointManager,
    means_in,
    numbered,
    unnumbered,
)
from tfdpsc.training.devices import ReplicaGroup

# These may differ between machines. The content behind the paths is compared instead.
_LOCAL_FLAGS = (
    *("data", "test_data", "schema", "model", "public_data"),
    *("calibration_data", "ledger", "total_epsilon"),  # Only the chief reads these.
    *("join_timeout", "device"),
)
_ERRORS: dict[str, type[Exception]] = {"InputError": InputError, "UnmetError": UnmetError}


def digest_of(positions: np.ndarray) -> str:
    """Equal files can decode to other records, as with another version of an image library."""
    return hashlib.sha256(np.sort(positions).astype("<f8").tobytes()).hexdigest()


def require_agreement(group: ReplicaGroup, data: Source, settings: Settings) -> None:
    """Raises the same error on every worker if any of them differs from the chief."""
    flags = {**dataclasses.asdict(data), **settings.options()}
    view = {f"--{k}": repr(v) for k, v in flags.items() if k not in _LOCAL_FLAGS}
    view["the version of tfdpsc"] = tfdpsc.__version__
    try:
        view |= {"the data": data.fingerprint(), "the model": settings.model.fingerprint()}
    except InputError as error:
        view["error"] = str(error)
    views = [json.loads(message) for message in group.exchange(json.dumps(view).encode())]
    if objection := _objection(views, settings):
        _wait_until_all_have_heard(group)
        raise InputError(objection)


def _objection(views: list[dict[str, str]], settings: Settings) -> str | None:
    for index, view in enumerate(views):
        if "error" in view:
            return f"On worker {index}: {view['error']}"
    for index, view in enumerate(views):
        if names := sorted(n for n in {*view, *views[0]} if view.get(n) != views[0].get(n)):
            return (
                f"Worker {index} and the chief disagree on {', '.join(names)}. Nothing was spent. "
                "Give every worker the same flags and the same files."
            )
    if settings.privacy.sampling != "poisson":
        return "Several workers can only sample by Poisson. Leave --sampling out."
    return None


def _wait_until_all_have_heard(group: ReplicaGroup) -> None:
    """Whoever leaves first can break the others' last exchange, so that one must say nothing."""
    with contextlib.suppress(ConnectionAbortedError):
        group.total(0)


class Chief:
    """The chief's side. With one worker it says nothing."""

    def __init__(self, group: ReplicaGroup) -> None:
        self.group = group
        self._others_listen = group.size > 1

    @contextlib.contextmanager
    def training(
        self, assignment: Callable[[], Mapping[str, Any]], network: Path
    ) -> Iterator[None]:
        """Has the others train beside this block. If it fails, they find out by losing us."""
        if self.group.size == 1:
            yield
            return
        self._send({"train": assignment()}, {p.name: p.read_bytes() for p in network.glob("[!.]*")})
        self._others_listen = False
        yield
        self._others_listen = True

    @contextlib.contextmanager
    def leading(self) -> Iterator[None]:
        """Dismisses the others after the block, with its error if it raised one."""
        try:
            yield
        except (InputError, UnmetError) as error:
            self.dismiss(error)
            raise
        self.dismiss()

    def dismiss(self, error: Exception | None = None) -> None:
        if self._others_listen:
            self._others_listen = False
            self._send({"error": [type(error).__name__, str(error)]} if error else {}, {})

    def _send(self, content: Mapping[str, Any], attached: Mapping[str, bytes]) -> None:
        parts = {"content": json.dumps(content).encode(), **attached}
        self.group.exchange(_packed({k: np.frombuffer(v, np.uint8) for k, v in parts.items()}))
        if "train" not in content:
            _wait_until_all_have_heard(self.group)


def _next_assignment(group: ReplicaGroup, folder: Path) -> dict[str, Any] | None:
    """Waits for the chief, and writes the initial network to `folder`. None is the dismissal."""
    parts = _unpacked(group.exchange(b"")[0])
    content = json.loads(parts.pop("content").tobytes())
    for name, values in parts.items():
        (folder / Path(name).name).write_bytes(values.tobytes())
    if "train" not in content:
        _wait_until_all_have_heard(group)
    if "error" in content:
        raise _ERRORS[content["error"][0]](f"The chief says: {content['error'][1]}")
    return content.get("train")


def assist(
    group: ReplicaGroup, data: Source, settings: Settings, announce: Callable[[str], None]
) -> int:
    """Trains what the chief assigns, until it is dismissed. Returns how many models that was."""
    from tfdpsc.models.network import Network
    from tfdpsc.selection.losses import make_objective
    from tfdpsc.training import loop

    count, share = 0, None
    with tempfile.TemporaryDirectory(prefix="tfdpsc-") as name:
        scratch = Path(name)
        while assignment := _next_assignment(group, scratch):
            announce(f"Training as worker {group.index} of {group.size}")
            if share is None:
                schema = Schema.from_json(assignment["schema"])
                version = (schema.spelling or Spelling()).version
                records = read(data, scratch=scratch, version=version).records
                records, positions = _share(group, records, assignment)
                share = loop.TrainingData(records, schema, scratch, positions)
            member, training = assignment["member"], settings.method.training
            objective = functools.partial(make_objective, training, settings.loss, member)
            seed = seed_for(settings.privacy.insecure_seed, f"worker {group.index}/{member}")
            plan, part = Plan(**assignment["plan"]), Part(**assignment["part"])
            loop.train(
                Network.load(scratch),
                share,
                loop.Task(settings.recipe, assignment["family"], objective),
                free(plan, Reason.CHIEF_PAYS, Randomness(seed), part, assignment["released"]),
                SharedCheckpoints(scratch / "checkpoints", group),
                group=group,
                copy=lambda: Network.load(scratch).head,
            )
            count += 1
    return count


def _share(
    group: ReplicaGroup, records: Records, assignment: Mapping[str, Any]
) -> tuple[Records, np.ndarray]:
    """Returns this worker's rows of the training split, with their positions."""
    positions = splits.unit_positions(records, bytes.fromhex(assignment["key"]))
    for rows in upgrade.training_rows(positions < assignment["train_edge"], records.has_label):
        if digest_of(positions[rows]) == assignment["positions"]:
            is_dealt = rows & (sampling.worker_of(positions, group.size) == group.index)
            return records.take(is_dealt), positions[is_dealt]
    raise InputError(
        "This worker reads other records from the files than the chief does, so a record could be "
        "counted twice. Install the same versions of all packages on every worker."
    )


class SharedCheckpoints(CheckpointManager):
    """A group's checkpoints, which only the chief has on disk.

    It keeps each worker's per-row state under that worker's place in the group. A resume with
    another number of workers deals the rows anew, and so starts that state afresh.
    """

    def __init__(self, folder: Path, group: ReplicaGroup) -> None:
        super().__init__(folder)
        self._group = group

    def save(self, checkpoint: Checkpoint, state: Mapping[str, np.ndarray]) -> None:
        local = {name + self._suffix: values for name, values in state.items() if _by_row(name)}
        merged = {name: values for name, values in state.items() if not _by_row(name)}
        for message in self._group.exchange(_packed(local)) if local else ():
            merged |= _unpacked(message)
        if self._group.index == 0:
            super().save(checkpoint, merged)

    def latest(self) -> tuple[Checkpoint, dict[str, np.ndarray] | None] | None:
        message = b""
        if self._group.index == 0 and (latest := super().latest()):
            saved, state = latest
            counts = np.array([saved.step, saved.updates, state is not None])
            weights = numbered("weight", saved.weights)
            message = _packed({**(state or {}), **saved.means, **weights, "at": counts})
        if not (message := self._group.exchange(message)[0]):
            return None
        arrays = _unpacked(message)
        step, updates, has_state = arrays["at"].tolist()
        state = {n: v for n, v in arrays.items() if not _by_row(n)}
        state |= {
            name.removesuffix(self._suffix): values
            for name, values in arrays.items()
            if name.endswith(self._suffix)
        }
        checkpoint = Checkpoint(step, updates, unnumbered("weight", arrays), means_in(arrays))
        return checkpoint, state if has_state else None

    @property
    def _suffix(self) -> str:
        return f"@{self._group.index} of {self._group.size}"


def _by_row(name: str) -> bool:
    return name.startswith("by_row_")


def _packed(arrays: Mapping[str, np.ndarray]) -> bytes:
    buffer = io.BytesIO()
    np.savez(buffer, **arrays)
    return buffer.getvalue()


def _unpacked(message: bytes) -> dict[str, np.ndarray]:
    with np.load(io.BytesIO(message)) as arrays:
        return dict(arrays)
