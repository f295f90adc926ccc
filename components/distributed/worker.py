"""A worker other than the chief. It trains on its share of the records, and keeps nothing."""

import functools
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from tfdpsc.components.distributed import chief
from tfdpsc.components.orchestration.settings import Settings
from tfdpsc.data import splits
from tfdpsc.data.schema import Schema
from tfdpsc.data.source import Source, read_dataset
from tfdpsc.errors import InputError
from tfdpsc.models.network import Network
from tfdpsc.privacy import sampling
from tfdpsc.privacy.charge import Reason, free
from tfdpsc.privacy.events import Part
from tfdpsc.privacy.plan import Plan
from tfdpsc.privacy.randomness import Randomness, seed_for
from tfdpsc.selection import losses
from tfdpsc.training import run
from tfdpsc.training.replicas import ReplicaGroup
from tfdpsc.training.shared_checkpoints import SharedCheckpoints


def assist(
    group: ReplicaGroup, data: Source, settings: Settings, announce: Callable[[str], None]
) -> int:
    """Trains what the chief assigns, until it is dismissed. Returns how many models that was."""
    count, share = 0, None
    with tempfile.TemporaryDirectory(prefix="tfdpsc-") as name:
        while assignment := chief.next_assignment(group, Path(name)):
            announce(f"Training as worker {group.index} of {group.size}")
            share = share or _Share(group, data, assignment, Path(name))
            share.train(assignment, settings)
            count += 1
    return count


class _Share:
    """This worker's rows of the training split."""

    def __init__(
        self, group: ReplicaGroup, data: Source, assignment: Mapping[str, Any], scratch: Path
    ) -> None:
        self._group, self._scratch = group, scratch
        records = read_dataset(data, scratch).train
        positions = splits.unit_positions(records, bytes.fromhex(assignment["key"]))
        is_trained = positions < assignment["train_edge"]
        # Only the splits of an older folder hold unlabelled rows.
        if chief.digest_of(positions[is_trained]) != assignment["positions"]:
            is_trained &= records.has_label
        if chief.digest_of(positions[is_trained]) != assignment["positions"]:
            raise InputError(
                "This worker reads other records from the files than the chief does, so a record "
                "could be counted twice. Install the same versions of all packages on every worker."
            )
        is_own = (sampling.worker_of(positions, group.size) == group.index) & is_trained
        schema = Schema.from_json(assignment["schema"])
        self._data = run.TrainingData(records.take(is_own), schema, scratch, positions[is_own])

    def train(self, assignment: Mapping[str, Any], settings: Settings) -> None:
        member, group = assignment["member"], self._group
        loss = (settings.method.training, settings.loss, member)
        objective = functools.partial(losses.make_objective, *loss)
        seed = seed_for(settings.privacy.insecure_seed, f"worker {group.index}/{member}")
        plan, part = Plan(**assignment["plan"]), Part(**assignment["part"])
        run.train(
            Network.load(self._scratch),
            self._data,
            run.Task(settings.recipe, assignment["family"], objective),
            free(plan, Reason.CHIEF_PAYS, Randomness(seed), part, assignment["released"]),
            SharedCheckpoints(self._scratch / "checkpoints", group),
            group=group,
            copy=lambda: Network.load(self._scratch).head,
        )
