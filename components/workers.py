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
from tfdpsc.training.checkpoints import Checkpoint, CheckpointManager
from tfdpsc.training.devices import ReplicaGroup

# These may differ between machines. The content behind the paths is compared instead.
_LOCAL_FLAGS = (
    *("data", "test_data", "schema", "model", "public_data"),
    *("calibration_data", "ledger", "total_epsilon"),  # Only the chief reads these.
    *("join_timeout", "device"),
)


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
    problems = [f"On worker {n}: {own['error']}" for n, own in enumerate(views) if "error" in own]
    for index, own in enumerate(views):
        if names := sorted({name for name, _ in own.items() ^ views[0].items()}):
            problems.append(
                f"Worker {index} and the chief disagree on {', '.join(names)}. Nothing was spent. "
                "Give every worker the same flags and the same files."
            )
    if settings.privacy.sampling != "poisson":
        problems.append("Several workers can only sample by Poisson. Leave --sampling out.")
    if problems:
        _wait_until_all_have_heard(group)
        raise InputError(problems[0])


def _wait_until_all_have_heard(group: ReplicaGroup) -> None:
    """Whoever leaves first can break the others' last exchange, so that one must say nothing."""
    with contextlib.suppress(ConnectionAbortedError):
        group.exchange(b"")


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
        if self.group.size > 1:
            attached = {path.name: np.fromfile(path, np.uint8) for path in network.glob("[!.]*")}
            _exchange(self.group, {"assignment": json.dumps(assignment()), **attached})
        self._others_listen = False
        yield
        self._others_listen = self.group.size > 1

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
            kind = "unmet" if isinstance(error, UnmetError) else "refused"
            _exchange(self.group, {kind: f"The chief says: {error}"} if error else {})
            _wait_until_all_have_heard(self.group)


def _next_assignment(group: ReplicaGroup, folder: Path) -> dict[str, Any] | None:
    """Waits for the chief, and writes the initial network to `folder`. None is the dismissal."""
    message = _exchange(group, {})[0]
    if "assignment" not in message:
        _wait_until_all_have_heard(group)
        for kind, words in message.items():
            raise (UnmetError if kind == "unmet" else InputError)(words.item())
        return None
    assignment = json.loads(message.pop("assignment").item())
    for name, content in message.items():
        content.tofile(folder / Path(name).name)
    return assignment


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
            share = share or loop.TrainingData(*_share(group, data, assignment, scratch))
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
    group: ReplicaGroup, data: Source, assignment: Mapping[str, Any], scratch: Path
) -> tuple[Records, Schema, Path, np.ndarray]:
    """Reads this worker's rows of the training split. Returns the arguments of `TrainingData`."""
    schema = Schema.from_json(assignment["schema"])
    records = read(data, scratch=scratch, version=(schema.spelling or Spelling()).version).records
    positions = splits.unit_positions(records, bytes.fromhex(assignment["key"]))
    in_split = positions < assignment["train_edge"]
    for rows in (in_split & records.has_label, in_split):  # The first edition kept unlabelled rows.
        if digest_of(positions[rows]) == assignment["positions"]:
            is_dealt = rows & (sampling.worker_of(positions, group.size) == group.index)
            return records.take(is_dealt), schema, scratch, positions[is_dealt]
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
        self._group, self._suffix = group, f"@{group.index} of {group.size}"

    def save(self, checkpoint: Checkpoint, state: Mapping[str, np.ndarray]) -> None:
        merged = {name: values for name, values in state.items() if not name.startswith("by_row_")}
        own = {name + self._suffix: state[name] for name in state.keys() - merged.keys()}
        for arrays in _exchange(self._group, own) if own else ():
            merged |= arrays
        if self._group.index == 0:
            super().save(checkpoint, merged)

    def latest(self) -> tuple[Checkpoint, dict[str, np.ndarray] | None] | None:
        found = super().latest() if self._group.index == 0 else None
        sent = {**(found[1] or {}), **found[0].arrays(), "step": found[0].step} if found else {}
        if not (arrays := _exchange(self._group, sent)[0]):
            return None
        state = {name: values for name, values in arrays.items() if not name.startswith("by_row_")}
        own = (name for name in arrays if name.endswith(self._suffix))
        state |= {name.removesuffix(self._suffix): arrays[name] for name in own}
        has_state = "format_version" in state
        return Checkpoint.of(int(arrays["step"]), arrays), state if has_state else None


def _exchange(group: ReplicaGroup, arrays: Mapping[str, Any]) -> list[dict[str, np.ndarray]]:
    """Returns every worker's arrays, by index."""
    np.savez(buffer := io.BytesIO(), **arrays)
    return [dict(np.load(io.BytesIO(message))) for message in group.exchange(buffer.getvalue())]
