"""What may look at a training while it runs."""

from typing import TYPE_CHECKING, Any

from tfdpsc.training.checkpoints import Checkpoint, CheckpointManager

if TYPE_CHECKING:
    from tfdpsc.models.network import Network


class Watch:
    """Sees one training's checkpoints, and may end it. This one does nothing.

    It sees no step between checkpoints: after a crash those are drawn again for free, which is
    sound only if nobody saw them. A step's time would also hint at its batch's secret size.
    """

    def stops_at(self, checkpoint: Checkpoint) -> bool:
        """Gets a checkpoint once the ledger counts it as released. True ends the training there."""
        return False

    def conclude(self, network: "Network", checkpoints: CheckpointManager) -> dict[str, Any]:
        """Returns more properties for the model. It may first go back to an earlier checkpoint."""
        return {}
