"""Reads pictures at the size that an imported model takes."""

import dataclasses

from tfdpsc.components.artifacts.examples import Examples
from tfdpsc.components.artifacts.training import ModelDescription
from tfdpsc.components.example_gen import ExampleGen
from tfdpsc.components.orchestration.component import Channel, Component, Input, Job, Properties
from tfdpsc.components.orchestration.inputs import ModelSource
from tfdpsc.components.orchestration.runner import Runner
from tfdpsc.data.readers.images import SHAPE_FACT
from tfdpsc.data.source import Source


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class PictureShape(Component):
    """Finds the shape in which the model should get pictures that would otherwise have `shape`."""

    OUTPUTS = {"description": ModelDescription}
    ACTIVITY = "Finding the model's input size"

    model: ModelSource
    shape: tuple[int, ...]

    def run(self, job: Job) -> Properties:
        from tfdpsc.models.build import picture_shape

        found = picture_shape(self.model.choice, self.model.given, self.shape)
        return {"description": {"shape": list(found)}}


def readings(
    runner: Runner, examples: Input[Examples], model: ModelSource
) -> list[Input[Examples]]:
    """Lists the readings of the data that the model can train on. The first is for a new training.

    Only the data itself tells whether it holds pictures, so it is read once at its own size. A
    backbone resizes whatever it gets, so one may have been trained on that reading too.
    """
    step = examples.producer if isinstance(examples, Channel) else None
    if not (isinstance(step, ExampleGen) and isinstance(step.data, Source)):
        return [examples]
    is_built_in = model.given is None and model.choice.source() == "built_in"
    if (
        is_built_in
        or step.data.image_size
        or SHAPE_FACT not in runner.get(examples)["public_facts"]
    ):
        return [examples]
    shape = tuple(runner.get(examples).declared().input_shape)
    found = runner.get(PictureShape(model=model, shape=shape).outputs["description"])
    if tuple(found["shape"]) == shape:
        return [examples]
    sized = dataclasses.replace(step, picture_shape=tuple(found["shape"])).outputs["examples"]
    return [sized, examples] if model.choice.is_backbone else [sized]
