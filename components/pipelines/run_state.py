"""The artifacts that make up one model, whether they are still to be made or are on disk."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tfdpsc.components.example_gen import has_own_test
from tfdpsc.components.orchestration.component import Input
from tfdpsc.components.orchestration.runner import Runner, address_of, stored_artifact

_SINGLE = ("examples", "budget", "schema", "methods", "release", "decision")
_OWNERS = ("test_scores", "evaluation")


@dataclasses.dataclass(frozen=True)
class Graph:
    """The later fields are None until their stage is wired.

    Attributes:
        names: The scores that the models offer.
        held_out: Calibration records that are no part of `examples`.
    """

    examples: Input
    budget: Input
    schema: Input
    models: tuple[Input, ...]
    names: tuple[str, ...]
    methods: Input | None = None
    release: Input | None = None
    decision: Input | None = None
    test_scores: Input | None = None
    evaluation: Input | None = None
    test_is_public: bool = False
    held_out: Input | None = None

    @property
    def calibration_examples(self) -> Input:
        """The examples that hold the calibration split."""
        return self.held_out or self.examples

    def ends(self) -> tuple[Input, ...]:
        """Returns the outputs that all of the model's spends lie behind."""
        return (*self.models, *([self.release] if self.release else []))

    def to_json(self, runner: Runner) -> dict[str, Any]:
        """Runs what is still to run, and returns where everything is."""
        models = [address_of(runner.get(model)) for model in self.models]
        single = {name: getattr(self, name) for name in (*_SINGLE, *_OWNERS)}
        return {
            **{name: source and address_of(runner.get(source)) for name, source in single.items()},
            "models": models,
            "names": list(self.names),
            "test_is_public": self.test_is_public,
            **({"held_out": address_of(runner.get(self.held_out))} if self.held_out else {}),
        }

    @classmethod
    def from_json(cls, stored: Mapping[str, Any], root: Path) -> "Graph":
        single = {n: stored[n] and stored_artifact(root, stored[n]) for n in (*_SINGLE, *_OWNERS)}
        return cls(
            **single,
            models=tuple(stored_artifact(root, address) for address in stored["models"]),
            names=tuple(stored["names"]),
            # An older folder may call a random part of the private file public.
            test_is_public=stored["test_is_public"] and has_own_test(single["examples"]),
            held_out=stored_artifact(root, stored["held_out"]) if "held_out" in stored else None,
        )
