"""The settings of PATE's teachers and their vote. Importing them loads no TensorFlow."""

import dataclasses

from tfdpsc.errors import InputError, require_choice, require_count, require_positive
from tfdpsc.privacy.settings import AGGREGATORS, MOST_STEPS

_MOST_TEACHERS = 5000


@dataclasses.dataclass(frozen=True)
class Voting:
    """The teachers and their vote.

    Attributes:
        teacher: What --model takes, or a module:function that returns an object with `fit` and
            `predict`. By default the same as the student.
        teachers: How many. By default one for every 100 records, and at most 250.
        aggregator: confident (Confident-GNMax), gnmax, lnmax or sparse_vector.
        max_answers: The cap on noisy answers or, for sparse_vector, on unstable queries. The noise
            then follows. By default the noise follows the number of teachers, and the cap from it.
        teacher_steps: A Keras teacher's training steps. By default 20 passes over its shard.
        teacher_learning_rate: A Keras teacher's first rate, for Adam.
    """

    teacher: str | None = None
    teachers: int | None = None
    aggregator: str = "confident"
    max_answers: int | None = None
    teacher_steps: int | None = None
    teacher_learning_rate: float | None = None

    def __post_init__(self) -> None:
        require_choice("aggregator", self.aggregator, AGGREGATORS)
        if self.teachers is not None:
            require_count("teachers", self.teachers, _MOST_TEACHERS)
            if self.teachers == 1:
                raise InputError("One teacher cannot hide in a vote. Use many more --teachers.")
        for name in ("max_answers", "teacher_steps"):
            if getattr(self, name) is not None:
                require_count(name, getattr(self, name), MOST_STEPS)
        if self.teacher_learning_rate is not None:
            require_positive("teacher_learning_rate", self.teacher_learning_rate)

    def count_for(self, nominal_units: float) -> int:
        """Returns how many teachers to train on about this many records or people."""
        most = 1000 if self.aggregator == "sparse_vector" else 250  # It needs wide leads.
        if self.teachers is not None and self.teachers > nominal_units:
            raise InputError(
                f"There are more teachers than the {nominal_units:,.0f} records to train them on. "
                "Lower --teachers."
            )
        return self.teachers or min(max(round(nominal_units / 100), 2), most)
