"""The artifacts up to a trained model."""

from typing import TYPE_CHECKING, Any

from tfdpsc import files
from tfdpsc.components.orchestration.artifact import Artifact
from tfdpsc.data.schema import FORMAT_VERSION, Schema
from tfdpsc.errors import InputError
from tfdpsc.privacy.budget import Budget, VoteBudget
from tfdpsc.training.checkpoints import CheckpointManager

if TYPE_CHECKING:
    from tfdpsc.models.network import Network
    from tfdpsc.selection.members import Member


class ModelDescription(Artifact):
    """What `ModelCheck` found out about the model."""


class PublicDescription(Artifact):
    """What a check found out about public data."""


class PlannedBudget(Artifact):
    """The noise of everything that will read the data."""

    KIND = "Budget"

    @property
    def budget(self) -> Budget:
        return Budget.from_json(self["budget"])

    @property
    def vote(self) -> VoteBudget:
        """The same, where it is known to be PATE's."""
        budget = self.budget
        assert isinstance(budget, VoteBudget)
        return budget


class ReleasedSchema(Artifact):
    """The classes and the column encodings, declared or paid for."""

    KIND = "Schema"

    @property
    def schema(self) -> Schema:
        stored = files.read_json(self.path / "schema.json", FORMAT_VERSION)
        return Schema.from_json({key: v for key, v in stored.items() if key != "statistics"})

    @property
    def statistics(self) -> list[Any] | None:
        """What the model's blank Normalization layers were adapted to, if they were."""
        return files.read_json(self.path / "schema.json", FORMAT_VERSION).get("statistics")


class Model(Artifact):
    """One trained network and its checkpoints."""

    def network(self, shipped: bool = False) -> "Network":
        """Loads the last step's network. See `Network.load` for `shipped`."""
        from tfdpsc.models.network import Network

        return Network.load(self.path / "network", shipped=shipped)

    def member(self) -> "Member":
        """Loads the network with exactly the checkpoints that it had when it finished."""
        from tfdpsc.selection.members import Member

        manager, checkpoints = CheckpointManager(self.path / "checkpoints"), []
        for step in self["checkpoints"]:
            if (checkpoint := manager.load(step)) is None:
                raise InputError(
                    f"The checkpoint of step {step} in {manager.folder} is damaged or missing. "
                    f"Restore it from a backup, or delete {self.path} to train, and pay, again."
                )
            checkpoints.append(checkpoint)
        return Member(self.network(shipped=True), checkpoints)


class Trials(Artifact):
    """The results of a search on public data."""


class Queries(Artifact):
    """PATE's public rows, and the order in which the teachers are asked about them."""


class Votes(Artifact):
    """The teachers' exact votes, which are as private as the data."""


class Labels(Artifact):
    """The teachers' noisy answers."""
