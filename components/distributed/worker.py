"""A worker other than the chief. It trains on its share of the records, and keeps nothing."""

import math
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from tfdpsc.components.distributed import chief
from tfdpsc.components.example_gen import randomness_for
from tfdpsc.components.orchestration.settings import Settings
from tfdpsc.components.trainer import units_of
from tfdpsc.data import splits
from tfdpsc.data.schema import Schema
from tfdpsc.data.source import Source, read_dataset
from tfdpsc.errors import InputError
from tfdpsc.models.input_spec import frozen_fingerprint
from tfdpsc.models.network import Network
from tfdpsc.privacy.events import Part
from tfdpsc.privacy.plan import Plan
from tfdpsc.selection.methods import registry
from tfdpsc.training import loop
from tfdpsc.training.distributed.checkpoints import SharedCheckpoints
from tfdpsc.training.features import compute_features
from tfdpsc.training.replicas import ReplicaGroup


def assist(
    team: ReplicaGroup, data: Source, settings: Settings, announce: Callable[[str], None]
) -> int:
    """Trains what the chief assigns, until it is dismissed. Returns how many models that was."""
    count, share = 0, None
    with tempfile.TemporaryDirectory(prefix="tfdpsc-") as name:
        while assignment := chief.next_assignment(team, Path(name)):
            announce(f"Training as worker {team.index} of {team.size}")
            share = share or _Share(team, data, assignment, Path(name))
            share.train(assignment, settings)
            count += 1
    return count


class _Share:
    """This worker's rows of the training split."""

    def __init__(
        self, team: ReplicaGroup, data: Source, assignment: Mapping[str, Any], scratch: Path
    ) -> None:
        self._team, self._scratch = team, scratch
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
        is_own = chief.is_in_share(positions, team) & is_trained
        self._records, self._positions = records.take(is_own), positions[is_own]
        self._features: dict[str, Any] = {}

    def train(self, assignment: Mapping[str, Any], settings: Settings) -> None:
        network, schema = Network.load(self._scratch), Schema.from_json(assignment["schema"])
        if (key := frozen_fingerprint(network.frozen_features)) not in self._features:
            self._features.clear()
            features = compute_features(
                network.frozen_features, self._records, schema, self._scratch
            )
            self._features[key] = features
        part, plan = Part(**assignment["part"]), Plan(**assignment["plan"])
        features, member = self._features[key], assignment["member"]
        seed, team = settings.privacy.insecure_seed, self._team
        loop.train(
            network.head,
            units_of(features, self._records, self._positions, part, schema, settings.recipe),
            registry.make_objective(
                settings.method.training,
                settings.loss,
                member,
                network.num_classes,
                len(self._records),
            ),
            plan,
            settings.recipe.completed(plan, assignment["family"], math.prod(features.shape[1:])),
            SharedCheckpoints(self._scratch / "checkpoints", team),
            loop.Unmetered(assignment["released"]),
            randomness_for(seed, f"worker {team.index}/{member}"),
            team=team,
            copy=lambda: Network.load(self._scratch).head,
        )
