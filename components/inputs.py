"""Data and models from outside the pipeline, each known to the cache by its content."""

import dataclasses
import hashlib
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tfdpsc import upgrade
from tfdpsc.data import reading, splits
from tfdpsc.data.records import Dataset, Records
from tfdpsc.data.schema import Schema
from tfdpsc.data.source import Source
from tfdpsc.fingerprints import text_of
from tfdpsc.models.settings import ModelChoice
from tfdpsc.privacy.settings import Voting

if TYPE_CHECKING:
    from tfdpsc.models.network import Network
    from tfdpsc.pate.teachers import Prototype


def records_fingerprint(records: Records) -> str:
    """Hashes the rows, whatever their order."""
    ungrouped = dataclasses.replace(records, groups=None)
    parts = [splits.unit_positions(one, bytes(32)) for one in (ungrouped, records)]
    return hashlib.sha256(text_of(sorted(zip(*parts, strict=True)))).hexdigest()


@dataclasses.dataclass(frozen=True, eq=False)
class MemoryData:
    """A data set in memory. `is_separate` declares that each row is a different person's."""

    dataset: Dataset
    is_separate: bool = False

    def fingerprint(self) -> str:
        stated = self.dataset.stated or self.dataset.declared
        declared = json.dumps(stated.to_json(), sort_keys=True)
        rows = records_fingerprint(self.dataset.records)
        return hashlib.sha256((declared + rows).encode()).hexdigest()


@dataclasses.dataclass(frozen=True, eq=False)
class MemoryRecords:
    """Rows in memory, known by their inputs and labels, and by the dropped `column` if named."""

    records: Records
    is_separate: bool = False
    column: str | None = None

    def fingerprint(self) -> str:
        records = self.records
        if self.column in records.dropped and isinstance(records.x, dict):
            x = {**records.x, self.column: records.dropped[self.column]}
            records = dataclasses.replace(records, x=x)
        return records_fingerprint(records)

    def read(self, schema: Schema, scratch: Path, split: str = "test") -> tuple[Records, int]:
        return self.records, 0


@dataclasses.dataclass(frozen=True, eq=False)
class RecordFile:
    """More labelled records, in a file that is read with the flags of the training data."""

    path: str
    flags: Source

    @property
    def is_separate(self) -> bool:
        return self.flags.is_separate

    def fingerprint(self) -> str:
        return self._source().fingerprint()

    def read(self, schema: Schema, scratch: Path, split: str = "test") -> tuple[Records, int]:
        """Returns the records, and the number of units that have neither a label nor a row."""
        dataset = reading.read(
            self._source(), schema, labelled=True, private=True, split=split, scratch=scratch
        )
        return dataset.records, dataset.left_out

    def _source(self) -> Source:
        # What was declared is stored with the training examples, so their files are not needed.
        return dataclasses.replace(self.flags, data=self.path, test_data=None, schema=None)


@dataclasses.dataclass(frozen=True, eq=False)
class MemoryInputs:
    """An array or a table in memory, which only the schema can turn into records."""

    x: Any

    def fingerprint(self) -> str:
        if hasattr(self.x, "keys") and getattr(self.x, "ndim", 2) > 1:
            # NumPy would abridge the text of a row that is an array.
            rows = {k: v.tolist() if getattr(v, "ndim", 1) > 1 else v for k, v in self.x.items()}
            content = text_of({name: list(values) for name, values in rows.items()})
        else:
            array = np.asarray(self.x)  # The bytes of an array of objects are their addresses.
            content = text_of(array.tolist()) if array.dtype == object else array.tobytes()
        return hashlib.sha256(content).hexdigest()


@dataclasses.dataclass(frozen=True, eq=False)
class ModelSource:
    """A model by its name or its file, or else a Keras model in memory.

    Attributes:
        default: The built-in model that the folder's plan was made for, if `choice` names none. An
            earlier version may have picked another than today's. It is no part of the key.
    """

    choice: ModelChoice
    keras_model: Any = None
    default: str | None = None

    def fingerprint(self) -> str:
        digest = hashlib.sha256(self.choice.fingerprint().encode())
        if self.keras_model is not None:
            digest.update(_architecture(self.keras_model).encode())
            if self.choice.weights != "reset":
                for weight in self.keras_model.weights:
                    digest.update(weight.numpy().tobytes())
        return digest.hexdigest()

    def family(self, kind: str, input_shape: Sequence[int]) -> str:
        if self.keras_model is not None:
            return "backbone" if self.choice.is_backbone else "imported"
        return self.default or self.choice.family(kind, input_shape)

    def public_facts(self, network: "Network | None" = None) -> tuple[str, ...]:
        from tfdpsc.models.builtin import revision_of

        if self.keras_model is None:
            return self.choice.public_facts(revision_of(network.model) if network else None)
        weights = "" if self.choice.weights == "reset" else " and initial weights"
        return (f"the given model's architecture{weights}",)

    def build(self, schema: Schema, member: int = 0, teacher: bool = False) -> "Network":
        from tfdpsc.models import build

        seed = None if self.choice.seed is None else self.choice.seed + member
        choice = dataclasses.replace(
            self.choice, model=self.choice.model or self.default, seed=seed
        )
        if self.keras_model is None:
            return build.build_network(choice, schema, teacher)
        return build.network_from_model(self.keras_model, schema, choice, teacher)

    def to_train(self, schema: Schema, training: str, member: int, statistics: Any) -> "Network":
        """Builds the network with its released statistics, and the outputs that its loss needs."""
        from tfdpsc.selection import losses
        from tfdpsc.training import adaptation

        network = self.build(schema, member)
        if statistics:
            adaptation.assign(network, statistics)
        count = losses.extra_outputs(training, network.num_classes)
        return network.with_extra_outputs(count, self.choice.seed) if count else network


@dataclasses.dataclass(frozen=True, eq=False)
class TeacherSource:
    """A Keras teacher or, if `estimator` is set, an object that learns from `model`'s features."""

    model: ModelSource
    voting: Voting
    estimator: Any = None
    origin: str = ""

    @classmethod
    def of(cls, teacher: Any, student: ModelSource, voting: Voting) -> "TeacherSource":
        """Takes what `fit_pate` takes as its teacher."""
        import keras

        from tfdpsc.models import loading

        if teacher is None:
            return cls(student, voting)
        choice = dataclasses.replace(
            student.choice, model=None, backbone=False, unfreeze=0, backbone_size=None
        )
        origin = ""
        if isinstance(teacher, str | os.PathLike):
            choice = dataclasses.replace(choice, model=os.fspath(teacher))
            if choice.source() != "function":
                return cls(ModelSource(choice), voting)
            origin, teacher = choice.fingerprint(), loading.call(os.fspath(teacher))
        if isinstance(teacher, keras.Model):
            return cls(ModelSource(choice, teacher), voting, None, origin)
        settings = f"{type(teacher).__qualname__} {getattr(teacher, '__dict__', '')}"
        return cls(student, voting, teacher, origin or settings)

    def fingerprint(self) -> str:
        # A function draws new initial weights at every call, so it goes by its file instead.
        is_function = self.origin and self.estimator is None
        model = "" if is_function else self.model.fingerprint()
        training = (self.voting.teacher_steps, self.voting.teacher_learning_rate)
        return hashlib.sha256(text_of((model, self.origin, training))).hexdigest()

    def prototype(self, schema: Schema) -> "Prototype":
        from tfdpsc.pate.teachers import Prototype

        network = self.model.build(schema, teacher=True)
        family = self.model.family(schema.kind, schema.input_shape)
        if family != "imported":
            # Random weights that all teachers start from would sway all their votes alike.
            kernel = network.head.trainable_variables[-2]
            kernel.assign(np.zeros(kernel.shape))
        training = (self.voting.teacher_steps, self.voting.teacher_learning_rate)
        return Prototype(network, family, self.estimator, *training)


def _architecture(model: Any) -> str:
    """Describes a model without the layer names and object ids that change from build to build."""
    import keras

    from tfdpsc.models.keras_internals import layers_in

    config = keras.saving.serialize_keras_object(model)
    numbers = {layer.name: f"layer {n}" for n, layer in enumerate(layers_in(model))}

    def stable(value: Any) -> Any:
        if isinstance(value, dict):
            skipped = ("name", "shared_object_id", "compile_config")
            return {str(k): stable(v) for k, v in value.items() if k not in skipped}
        if isinstance(value, list | tuple):
            return [stable(item) for item in value]
        if isinstance(value, str):
            return numbers.get(value) or upgrade.first_layer_module(value)
        return value

    return json.dumps(stable(config), sort_keys=True, default=str)
