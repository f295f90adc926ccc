"""Times a step of the small CNN behind each augmentation, as a multiple of the step without any.

    python -m benchmarks.augmentation [NAME ...]

Times are CPU time, the least of several steps. Keras's are those of `train_on_batch`.
"""

import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from tfdpsc import runtime

runtime.set_defaults()

import keras  # noqa: E402
from keras import layers  # noqa: E402

from tfdpsc.training.clipping.chunks import Batch  # noqa: E402
from tfdpsc.training.clipping.engines import make_engine  # noqa: E402
from tfdpsc.training.clipping.unit_loss import UnitLoss  # noqa: E402

SHAPE, BATCH, CLASSES = (28, 28, 3), 512, 10
UNIT = {"value_range": (0, 1)}
AUGMENTATIONS: dict[str, Callable[[], list[Any]]] = {
    "none": list,
    "rotation": lambda: [layers.RandomRotation(0.1)],
    "pad_crop_flip": lambda: [
        *(layers.ZeroPadding2D(4), layers.RandomCrop(*SHAPE[:2]), layers.RandomFlip("horizontal"))
    ],
    "zoom_shift": lambda: [layers.RandomZoom(0.1), layers.RandomTranslation(0.1, 0.1)],
    "colour": lambda: [
        *(layers.RandomBrightness(0.2, **UNIT), layers.RandomContrast(0.2, **UNIT)),
        *(layers.RandomHue(0.1, **UNIT), layers.RandomSaturation(0.2, **UNIT)),
    ],
    "erasing": lambda: [layers.RandomErasing(**UNIT)],
    "perspective": lambda: [layers.RandomPerspective()],
    "sharpness_blur": lambda: [
        layers.RandomSharpness(0.3, **UNIT),
        layers.RandomGaussianBlur(**UNIT),
    ],
}


def seconds(step: Callable[[], Any]) -> float:
    times = []
    for _ in range(8):
        start = time.process_time()
        step()
        times.append(time.process_time() - start)
    return min(times)


def measure(name: str) -> tuple[float, float]:
    """Gives the seconds of a private step's clipped sum, and of a step of Keras."""
    model = keras.Sequential([keras.Input(SHAPE), *AUGMENTATIONS[name]()])
    for filters, size, padding in ((16, 8, "same"), (32, 4, "valid")):
        model.add(layers.Conv2D(filters, size, 2, padding, activation="tanh"))
        model.add(layers.MaxPooling2D(2, 1))
    for layer in (layers.Flatten(), layers.Dense(32, "tanh"), layers.Dense(CLASSES)):
        model.add(layer)
    rng = np.random.default_rng(0)
    x = rng.random((BATCH, *SHAPE), np.float32)
    y = np.eye(CLASSES, dtype=np.float32)[rng.integers(0, CLASSES, BATCH)]

    def loss(outputs: Any, targets: Any) -> Any:
        return keras.losses.categorical_crossentropy(targets, outputs, from_logits=True)

    engine = make_engine("auto", UnitLoss(model, loss, 1, CLASSES), 1.0, BATCH)
    ones = np.ones(BATCH, np.float32)
    batch = Batch(np.arange(BATCH)[:, None], y[:, None], ones[:, None], ones, seed=0)
    model.compile("sgd", keras.losses.CategoricalCrossentropy(from_logits=True))
    return seconds(lambda: engine.clipped_sum(x, batch)), seconds(
        lambda: model.train_on_batch(x, y)
    )


def main() -> None:
    plain = measure("none")
    print(f"Without augmentation: tfdpsc {plain[0] * 1e3:.0f} ms, Keras {plain[1] * 1e3:.0f} ms\n")
    print("| Augmentation | tfdpsc | Keras |\n|---|---|---|")
    for name in sys.argv[1:] or list(AUGMENTATIONS)[1:]:
        ours, stock = np.divide(measure(name), plain)
        print(f"| {name} | {ours:.2f}× | {stock:.2f}× |", flush=True)


if __name__ == "__main__":
    main()
