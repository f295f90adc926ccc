"""Pretrained transformers: their families, their weights, and the image encoders among them."""

import dataclasses
import functools
import math
from typing import Any

import keras
import numpy as np
from keras import layers

from tfdpsc.errors import InputError
from tfdpsc.models.hub import Snapshot, missing_extra
from tfdpsc.models.input_adapters import PIXEL_MAX
from tfdpsc.models.layers.pillow_resizing import PillowResizing
from tfdpsc.models.layers.transformer import PositionEmbedding, TransformerBlock

_WEIGHTS, _SHARDS = "model.safetensors", "model.safetensors.index.json"
_PILLOW_FILTERS = {0: "nearest", 1: "lanczos3", 2: "bilinear", 3: "bicubic"}


@dataclasses.dataclass(frozen=True)
class Family:
    """An architecture, by what `transformers` calls the parts of its blocks.

    Attributes:
        takes: `text` or `images`.
        blocks: What precedes a block's number.
        projections: The query, key or value, with `{}` for that word.
        merge: With the next four, the parts of `TransformerBlock` that have these names.
        scales: LayerScale factors, by the part whose output they multiply.
    """

    takes: str
    blocks: str
    projections: str
    merge: str
    attention_norm: str
    expand: str
    contract: str
    perceptron_norm: str
    scales: dict[str, str] = dataclasses.field(default_factory=dict)

    def name_of(self, part: str) -> str:
        """Returns the checkpoint's name for a part of a block."""
        return getattr(self, part, None) or self.projections.format(part)


FAMILIES = {
    "bert": Family(
        takes="text",
        blocks="encoder.layer",
        projections="attention.self.{}",
        merge="attention.output.dense",
        attention_norm="attention.output.LayerNorm",
        expand="intermediate.dense",
        contract="output.dense",
        perceptron_norm="output.LayerNorm",
    ),
    "distilbert": Family(
        takes="text",
        blocks="transformer.layer",
        projections="attention.{:.1}_lin",
        merge="attention.out_lin",
        attention_norm="sa_layer_norm",
        expand="ffn.lin1",
        contract="ffn.lin2",
        perceptron_norm="output_layer_norm",
    ),
    "vit": Family(
        takes="images",
        blocks="encoder.layer",
        projections="attention.attention.{}",
        merge="attention.output.dense",
        attention_norm="layernorm_before",
        expand="intermediate.dense",
        contract="output.dense",
        perceptron_norm="layernorm_after",
    ),
}
FAMILIES["xlm-roberta"] = FAMILIES["bert"]
FAMILIES["dinov2"] = dataclasses.replace(
    FAMILIES["vit"],
    attention_norm="norm1",
    expand="mlp.fc1",
    contract="mlp.fc2",
    perceptron_norm="norm2",
    scales={"merge": "layer_scale1.lambda1", "contract": "layer_scale2.lambda1"},
)
# Settings that would change the arithmetic, each with the one value that the blocks implement.
_FIXED = {
    "hidden_act": "gelu",
    "activation": "gelu",
    "position_embedding_type": "absolute",
    "is_decoder": False,
    "qkv_bias": True,
    "use_swiglu_ffn": False,
    "num_channels": 3,
}


class HubWeights:
    """A model's weights as float32 arrays, by their names without the model's prefix."""

    def __init__(self, snapshot: Snapshot) -> None:
        try:
            import safetensors
        except ImportError as error:
            raise missing_extra(snapshot.name) from error
        self._snapshot, config = snapshot, snapshot.config
        for key, value in _FIXED.items():
            if config.get(key, value) != value:
                raise snapshot.refusal(f"its {key} is {config[key]}, and only {value} is supported")
        snapshot.fetch(_WEIGHTS, _SHARDS)
        shards = {_WEIGHTS}
        if not (snapshot.folder / _WEIGHTS).exists() and (snapshot.folder / _SHARDS).exists():
            shards = set(snapshot.read(_SHARDS)["weight_map"].values())
        self._keys: dict[str, tuple[Any, str]] = {}
        for shard in sorted(shards):
            snapshot.fetch(shard)
            file = safetensors.safe_open(snapshot.path(shard), "numpy")
            # BERT's first checkpoints name a norm's weights as TensorFlow did.
            self._keys |= {
                key.removeprefix(f"{config['model_type'].removeprefix('xlm-')}.")
                .replace("LayerNorm.gamma", "LayerNorm.weight")
                .replace("LayerNorm.beta", "LayerNorm.bias"): (file, key)
                for key in file.keys()  # noqa: SIM118 (not a dict)
            }

    def __contains__(self, name: str) -> bool:
        return name in self._keys

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self:
            raise self._snapshot.refusal(f"its weights lack {name}")
        file, key = self._keys[name]
        return np.asarray(file.get_tensor(key), np.float32)

    def pair(self, name: str) -> list[np.ndarray]:
        """Returns a layer's kernel or scale, and its bias, as Keras holds them."""
        return [self[f"{name}.weight"].T, self[f"{name}.bias"]]

    def blocks(self) -> list[TransformerBlock]:
        """Returns the transformer's blocks, with their weights."""
        config = self._snapshot.config
        count = config.get("num_hidden_layers") or config["n_layers"]
        return [self._block(number) for number in range(count)]

    def _block(self, number: int) -> TransformerBlock:
        config = self._snapshot.config
        family = FAMILIES[config["model_type"]]
        prefix = f"{family.blocks}.{number}."
        hidden, width = self[f"{prefix}{family.expand}.weight"].shape
        block = TransformerBlock(
            heads=config.get("num_attention_heads") or config["n_heads"],
            hidden=hidden,
            epsilon=config.get("layer_norm_eps", 1e-12),
            norm_first=family.takes == "images",
            name=f"block_{number}",
        )
        block.build((None, None, width))
        for part, variables in block.parts.items():
            scale = self[prefix + family.scales[part]] if part in family.scales else 1
            values = self.pair(prefix + family.name_of(part))
            for variable, value in zip(variables, values, strict=True):
                variable.assign(value * scale)
        return block


def embedded_images(snapshot: Snapshot, images: Any, side: int | None, is_8_bit: bool) -> Any:
    """Returns the class token's final state, [rows, width].

    Args:
        snapshot: The model.
        images: Symbolic [rows, height, width, 3], from 0 to 1.
        side: The side of the square that the encoder sees. None is the model's own.
        is_8_bit: Whether they were whole numbers from 0 to 255.
    """
    patch = snapshot.config["patch_size"]
    if side is not None and side % patch:
        lower = max(patch, side - side % patch)
        raise InputError(
            f"--backbone_size={side}, but {snapshot.name} cuts images into patches of {patch} "
            f"pixels. Give a multiple of that, such as {lower} or {lower + patch}."
        )
    x = _preprocessed(snapshot, images, side, is_8_bit)
    weights = HubWeights(snapshot)
    kernel, bias = weights.pair("embeddings.patch_embeddings.projection")
    patches = layers.Conv2D(len(bias), patch, patch, kernel_initializer="zeros", name="patches")
    x = patches(x)
    patches.set_weights([kernel.swapaxes(0, 1), bias])
    grid, positions = x.shape[1:3], PositionEmbedding(name="positions")
    # The class token is a zero in front, to which its position adds the token's value too.
    x = positions(layers.ZeroPadding1D((1, 0))(layers.Reshape((math.prod(grid), len(bias)))(x)))
    positions.set_weights([_positions(weights, grid)])
    for block in weights.blocks():
        x = block(x)
    x = layers.Flatten()(layers.Cropping1D((0, math.prod(grid)), name="class_token")(x))
    norm = layers.LayerNormalization(epsilon=block.epsilon, name="final_norm")
    x = norm(x)
    norm.set_weights(weights.pair("layernorm"))
    return x


def _preprocessed(snapshot: Snapshot, x: Any, side: int | None, is_8_bit: bool) -> Any:
    """Resizes, crops and normalises. Another `side` scales the resizing and the crop alike."""
    config = snapshot.read("preprocessor_config.json")
    size = config.get("size", 224)
    crop = _side_of(config["crop_size"]) if config.get("do_center_crop") else _side_of(size)
    side = side or crop
    short = max(side, round(_side_of(size) * side / crop))
    shape = [short, short]
    if isinstance(size, dict) and "shortest_edge" in size:
        shape = [short * length // min(x.shape[1:3]) for length in x.shape[1:3]]
    if shape != list(x.shape[1:3]):
        method = _PILLOW_FILTERS.get(config.get("resample"), "bilinear")
        resizing = (
            PillowResizing if is_8_bit else functools.partial(layers.Resizing, antialias=True)
        )
        x = resizing(shape[0], shape[1], method)(x)
    if shape != [side, side]:
        x = layers.Cropping2D([((n - side) // 2, (n - side + 1) // 2) for n in shape])(x)
    factor = config.get("rescale_factor", 1 / PIXEL_MAX) if config.get("do_rescale", True) else 1
    mean, deviation = np.array(0.0), np.array(1.0)
    if config.get("do_normalize", True):
        mean, deviation = (np.array(config.get(key, 0.5)) for key in ("image_mean", "image_std"))
    scale, offset = factor * PIXEL_MAX / deviation, -mean / deviation
    return layers.Rescaling(scale.tolist(), offset.tolist(), name="pretraining_scale")(x)


def _side_of(size: int | dict[str, int]) -> int:
    return min(keras.tree.flatten(size))


def _positions(weights: HubWeights, grid: tuple[int, int]) -> np.ndarray:
    """Returns [1 + patches, width], with the pretraining's grid of positions resized to ours."""
    [known] = weights["embeddings.position_embeddings"]
    side = math.isqrt(len(known) - 1)
    down, across = (_bicubic(side, length) for length in grid)
    patches = np.einsum(
        "yi,xj,ijc->yxc", down, across, known[1:].reshape(side, side, -1), optimize=True
    )
    first = known[:1] + weights["embeddings.cls_token"][0]
    return np.concatenate([first, patches.reshape(math.prod(grid), -1)])


def _bicubic(old: int, new: int) -> np.ndarray:
    """Returns PyTorch's bicubic resizing as a matrix [new, old].

    Its cubic has a = −0.75 and repeats the border. TensorFlow's does neither.
    """
    centres = (np.arange(new)[:, None] + 0.5) * old / new - 0.5
    taps = np.floor(centres).astype(int) + np.arange(-1, 3)
    d, a = np.abs(centres - taps), -0.75
    shares = np.where(d <= 1, ((a + 2) * d - a - 3) * d * d + 1, a * (((d - 5) * d + 8) * d - 4))
    matrix = np.zeros((new, old))
    np.add.at(matrix, (np.arange(new)[:, None], taps.clip(0, old - 1)), shares)
    return matrix
