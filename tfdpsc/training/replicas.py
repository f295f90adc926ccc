"""The devices that take part in a training. This is the group of one; see `distributed/`."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tfdpsc.privacy.randomness import Randomness

if TYPE_CHECKING:
    from tfdpsc.training.clipping.types import Engine


class ReplicaGroup:
    """Every worker calls each method at the same point of the loop.

    Attributes:
        index: This worker's number. The chief is 0.
        size: How many workers there are. Each may have several devices.
        replicas: How many devices they have together.
    """

    index = 0
    size = 1
    replicas = 1

    def engine(
        self, model: Any, copy: Callable[[], Any] | None, make: Callable[[Any], "Engine"]
    ) -> "Engine":
        """Returns an engine whose sum is that of the whole group's batches.

        Args:
            model: What the optimizer updates.
            copy: Makes a further one of the same kind, for another device.
            make: Makes one device's engine for its model.
        """
        return make(model)

    def synchronize(self) -> None:
        """Hands the model's weights to this worker's other devices."""

    def noise_source(self, own: Randomness) -> Randomness:
        """Returns the group's one source of noise."""
        return own

    def total(self, value: float) -> float:
        """Adds up one number from each worker."""
        return value

    def exchange(self, message: bytes) -> list[bytes]:
        """Returns every worker's message, by index."""
        return [message]
