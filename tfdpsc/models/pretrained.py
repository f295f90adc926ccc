"""Pretrained transformers for images and for text, built as their files tell their libraries to."""

import base64
import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
from keras import layers

from tfdpsc.data.schema import Schema
from tfdpsc.errors import InputError
from tfdpsc.models.hub import Snapshot, import_extra
from tfdpsc.models.input_adapters import PIXEL_MAX
from tfdpsc.models.layers.pillow_resizing import PillowResizing
from tfdpsc.models.layers.sentencepiece import WORD_START, SentencePiece
from tfdpsc.models.layers.table_encoder import TableEncoder
from tfdpsc.models.layers.text_encoder import POOLINGS, TextEncoder, Tokenizer
from tfdpsc.models.layers.transformer import PositionEmbedding, TransformerBlock
from tfdpsc.models.layers.wordpiece import CONTINUATION, WordPiece

_WEIGHTS, _SHARDS = "model.safetensors", "model.safetensors.index.json"
_PILLOW_FILTERS = {0: "nearest", 1: "lanczos3", 2: "bilinear", 3: "bicubic"}
_SENTENCE_FILES = ("modules.json", "sentence_bert_config.json")
_SIGNS_OF_SENTENCES = (*_SENTENCE_FILES, "config_sentence_transformers.json", "1_Pooling")
_UNSUPPORTED = "its tokenizer is not BERT's WordPiece or XLM-RoBERTa's SentencePiece"
TEXT_FAMILIES, IMAGE_FAMILIES = ("bert", "distilbert", "xlm-roberta"), ("vit", "dinov2")
# What the families' checkpoints call each part of a `TransformerBlock`.
_PART_NAMES = {
    "query": ("attention.self.query", "attention.q_lin", "attention.attention.query"),
    "key": ("attention.self.key", "attention.k_lin", "attention.attention.key"),
    "value": ("attention.self.value", "attention.v_lin", "attention.attention.value"),
    "merge": ("attention.output.dense", "attention.out_lin"),
    "attention_norm": ("attention.output.LayerNorm", "sa_layer_norm", "layernorm_before", "norm1"),
    "expand": ("intermediate.dense", "ffn.lin1", "mlp.fc1"),
    "contract": ("output.dense", "ffn.lin2", "mlp.fc2"),
    "perceptron_norm": ("output.LayerNorm", "output_layer_norm", "layernorm_after", "norm2"),
}
# DINOv2's LayerScale factors, by the part whose output they multiply.
_SCALES = {"merge": "layer_scale1.lambda1", "contract": "layer_scale2.lambda1"}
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
        safetensors = import_extra("safetensors", snapshot.name)
        self._snapshot, config = snapshot, snapshot.config
        for key, value in _FIXED.items():
            if config.get(key, value) != value:
                raise snapshot.refusal(f"its {key} is {config[key]}, and only {value} is supported")
        if not any(snapshot.folder.glob("*.safetensors")):  # Some whole files have a stale index.
            snapshot.fetch(_WEIGHTS)
        shards = {_WEIGHTS}
        if not (snapshot.folder / _WEIGHTS).exists() and (snapshot.folder / _SHARDS).exists():
            shards = set(snapshot.read(_SHARDS)["weight_map"].values())
        self.keys: dict[str, tuple[Any, str]] = {}
        for shard in sorted(shards):
            snapshot.fetch(shard)
            file = safetensors.safe_open(snapshot.path(shard), "numpy")
            for key in file.keys():  # noqa: SIM118 (not a dict)
                name = key.removeprefix(f"{config['model_type'].removeprefix('xlm-')}.")
                # BERT's first checkpoints name a norm's weights as TensorFlow did.
                name = name.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")
                self.keys[name] = file, key

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self.keys:
            raise self._snapshot.refusal(f"its weights lack {name}")
        file, key = self.keys[name]
        return np.asarray(file.get_tensor(key), np.float32)

    def pair(self, *names: str) -> list[np.ndarray]:
        """Returns the kernel or scale, and the bias, of the layer that has one of these names."""
        name = next((name for name in names if f"{name}.weight" in self.keys), names[0])
        return [self[f"{name}.weight"].T, self[f"{name}.bias"]]

    def blocks(self) -> Iterator[TransformerBlock]:
        """Yields the transformer's blocks, with their weights."""
        config, family = self._snapshot.config, self._snapshot.family
        for number in range(config.get("num_hidden_layers") or config["n_layers"]):
            prefix = f"{'transformer' if family == 'distilbert' else 'encoder'}.layer.{number}."
            pairs = {p: self.pair(*(prefix + n for n in names)) for p, names in _PART_NAMES.items()}
            width, hidden = pairs["expand"][0].shape
            block = TransformerBlock(
                heads=config.get("num_attention_heads") or config["n_heads"],
                hidden=hidden,
                epsilon=config.get("layer_norm_eps", 1e-12),
                norm_first=family in IMAGE_FAMILIES,
                name=f"block_{number}",
            )
            block.build((None, None, width))
            for part, variables in block.parts.items():
                scale = (
                    self[prefix + _SCALES[part]] if family == "dinov2" and part in _SCALES else 1
                )
                for variable, value in zip(variables, pairs[part], strict=True):
                    variable.assign(value * scale)
            yield block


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
    size = config.get("size", 224)  # Each size is a number, or a dict of them.
    crop = min(keras.tree.flatten(config["crop_size"] if config.get("do_center_crop") else size))
    side = side or crop
    short = max(side, round(min(keras.tree.flatten(size)) * side / crop))
    shape = [short, short]
    if isinstance(size, dict) and "shortest_edge" in size:
        shape = [short * length // min(x.shape[1:3]) for length in x.shape[1:3]]
    if shape != list(x.shape[1:3]):
        method = _PILLOW_FILTERS.get(config.get("resample"), "bilinear")
        smooth = functools.partial(layers.Resizing, antialias=True)
        x = (PillowResizing if is_8_bit else smooth)(shape[0], shape[1], method)(x)
    if shape != [side, side]:
        x = layers.Cropping2D([((n - side) // 2, (n - side + 1) // 2) for n in shape])(x)
    factor = config.get("rescale_factor", 1 / PIXEL_MAX) if config.get("do_rescale", True) else 1
    mean, deviation = np.array(0.0), np.array(1.0)
    if config.get("do_normalize", True):
        mean, deviation = (np.array(config.get(key, 0.5)) for key in ("image_mean", "image_std"))
    scale, offset = factor * PIXEL_MAX / deviation, -mean / deviation
    return layers.Rescaling(scale.tolist(), offset.tolist(), name="pretraining_scale")(x)


def _positions(weights: HubWeights, grid: tuple[int, int]) -> np.ndarray:
    """Returns [1 + patches, width], with the pretraining's grid of positions resized to ours."""
    [known] = weights["embeddings.position_embeddings"]
    side = math.isqrt(len(known) - 1)
    down, across = (_bicubic(side, length) for length in grid)
    square = known[1:].reshape(side, side, -1)
    patches = np.einsum("yi,xj,ijc->yxc", down, across, square, optimize=True)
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


def embedded_table(snapshot: Snapshot, schema: Schema, inputs: dict[str, Any]) -> Any:
    """Returns each text's embedding beside the other features, for a table's symbolic columns.

    An embedding has norm 1, so a text weighs about as much as any other column.
    """
    encoder = text_encoder(snapshot)
    features = [encoder(inputs[c.tensor_name]) for c in schema.columns if c.type == "text"]
    if others := tuple(column for column in schema.columns if column.type != "text"):
        table = TableEncoder(dataclasses.replace(schema, columns=others))
        features.append(table({c.tensor_name: inputs[c.tensor_name] for c in others}))
    return keras.layers.Concatenate()(features) if features[1:] else features[0]


def text_encoder(snapshot: Snapshot) -> TextEncoder:
    """Returns the frozen encoder."""
    if any((snapshot.folder / name).exists() for name in _SIGNS_OF_SENTENCES):
        for file in _SENTENCE_FILES:
            snapshot.has(file, must=True)
    config = _sentence_settings(snapshot, "config_sentence_transformers.json")
    prompt = config["prompts"][name] if (name := config.get("default_prompt_name")) else ""
    pooling, (tokenizer, ends) = _pooling(snapshot, prompt), tokenizer_of(snapshot)
    weights = HubWeights(snapshot)
    tokens = weights["embeddings.word_embeddings.weight"]
    positions = weights["embeddings.position_embeddings.weight"][_first_position(snapshot) :]
    if (segments := "embeddings.token_type_embeddings.weight") in weights.keys:
        positions = positions + weights[segments][0]  # A lone text is all of the first segment.
    (size, width), blocks = tokens.shape, list(weights.blocks())
    encoder = TextEncoder(tokenizer, blocks, size, width, ends, pooling, prompt, name="encoder")
    variables = [encoder.tokens, encoder.positions, *encoder.norm]
    values = [tokens, positions[: tokenizer.most_tokens + 2], *weights.pair("embeddings.LayerNorm")]
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)
    encoder.trainable = False
    return encoder


def _first_position(snapshot: Snapshot) -> int:
    """RoBERTa numbers its positions from after the id of its padding."""
    return snapshot.config.get("pad_token_id", 1) + 1 if snapshot.family == "xlm-roberta" else 0


def tokenizer_of(snapshot: Snapshot) -> tuple[Tokenizer, list[int]]:
    """Returns the tokenizer, and the ids of the tokens that open and close a text."""
    # As in `transformers`, the settings overrule the tokenizer's own file.
    settings = snapshot.read("tokenizer_config.json", {})
    sentences = _sentence_settings(snapshot, "sentence_bert_config.json")
    described = snapshot.read("tokenizer.json", {}) or _from_vocabulary(snapshot, settings)
    positions = snapshot.config["max_position_embeddings"] - _first_position(snapshot)
    wanted = sentences.get("max_seq_length") or settings.get("model_max_length") or positions
    side = settings.get("truncation_side") or (described.get("truncation") or {}).get("direction")
    limits = {"most_tokens": min(wanted, positions) - 2, "keeps_end": side in ("left", "Left")}
    model, normalizer = described["model"], described["normalizer"] or {}
    if "unk_id" in model and not sentences.get("do_lower_case"):
        return _sentencepiece(snapshot, described, limits)
    if not (
        model.get("continuing_subword_prefix", CONTINUATION) == CONTINUATION
        and described["pre_tokenizer"] == {"type": "BertPreTokenizer"}
        and normalizer.get("clean_text")
    ):
        raise snapshot.refusal(_UNSUPPORTED)
    lowercase = settings.get("do_lower_case", normalizer.get("lowercase", True))
    strip_accents = settings.get("strip_accents", normalizer.get("strip_accents"))
    splits_chinese = normalizer.get("handle_chinese_chars", True)
    tokenizer = WordPiece.of(
        model["vocab"],
        lowercase=lowercase or sentences.get("do_lower_case", False),
        strip_accents=lowercase if strip_accents is None else strip_accents,
        splits_chinese=settings.get("tokenize_chinese_chars", splits_chinese),
        longest_word=model.get("max_input_chars_per_word", 100),
        unknown=model["vocab"][model.get("unk_token", "[UNK]")],
        **limits,
    )
    return tokenizer, [model["vocab"]["[CLS]"], model["vocab"]["[SEP]"]]


def _from_vocabulary(snapshot: Snapshot, settings: dict[str, Any]) -> dict[str, Any]:
    """Returns the tokenizer.json that `transformers` makes of BERT's vocab.txt."""
    kind = settings.get("tokenizer_class", "BertTokenizer").removesuffix("Fast")
    if kind not in ("BertTokenizer", "DistilBertTokenizer"):
        raise snapshot.refusal(f"it has no tokenizer.json, and {_UNSUPPORTED}")
    snapshot.fetch("vocab.txt")
    pieces = snapshot.path("vocab.txt").read_text("utf-8").removesuffix("\n").split("\n")
    return {
        "normalizer": {"clean_text": True},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "model": {"vocab": {piece: number for number, piece in enumerate(pieces)}},
    }


def _sentencepiece(
    snapshot: Snapshot, described: dict[str, Any], limits: dict[str, Any]
) -> tuple[Tokenizer, list[int]]:
    model, steps = described["model"], []
    for part, inner in (("normalizer", "normalizers"), ("pre_tokenizer", "pretokenizers")):
        for step in (described[part] or {}).get(inner, [described[part] or {}]):
            # Steps that only tidy white space change nothing here, as every text is tidied.
            is_strip = step.get("type") in ("Strip", "WhitespaceSplit")
            if not is_strip and step.get("pattern") != {"Regex": " {2,}"}:
                steps.append(step)
    if (
        [step.get("type") for step in steps] != ["Precompiled", "Metaspace"]
        or steps[1]["replacement"] != WORD_START
        or steps[1].get("prepend_scheme", "always") != "always"
        or not steps[1].get("add_prefix_space", True)
        or model.get("byte_fallback")
    ):
        raise snapshot.refusal(_UNSUPPORTED)
    ids = {piece: number for number, (piece, _) in enumerate(model["vocab"])}
    special = {token["content"] for token in described["added_tokens"] if token["special"]}
    tokenizer = SentencePiece.of(
        {piece: number for piece, number in ids.items() if piece not in special},
        [score for _, score in model["vocab"]],
        base64.b64decode(steps[0]["precompiled_charsmap"]),
        unknown=model["unk_id"],
        **limits,
    )
    return tokenizer, [ids["<s>"], ids["</s>"]]


def _sentence_settings(snapshot: Snapshot, file: str) -> dict[str, Any]:
    """Returns a file of sentence-transformers, which reads none unless there are modules."""
    return snapshot.read(file, {}) if snapshot.has("modules.json") else {}


def _pooling(snapshot: Snapshot, prompt: str) -> str:
    """Follows sentence-transformers, which takes the mean where a model names no pooling."""
    modes = ["mean"]
    for module in snapshot.read("modules.json", []):
        kind = module["type"].rpartition(".")[2]
        if kind == "Pooling":
            config = snapshot.read(f"{module['path']}/config.json")
            if prompt and not config.get("include_prompt", True):
                raise snapshot.refusal("it pools without its prompt, which is not supported")
            # Newer files name the mode. Older ones have a switch such as pooling_mode_cls_token.
            chosen = [
                k.split("_")[2] for k in config if k.startswith("pooling_mode_") and config[k]
            ]
            modes = keras.tree.flatten(config.get("pooling_mode") or chosen)
        elif kind not in ("Transformer", "Normalize"):
            raise snapshot.refusal(f"its {kind} module is not supported")
    if len(modes) != 1 or modes[0] not in POOLINGS:
        raise snapshot.refusal(f"it pools by {' and '.join(modes)}, which is not supported")
    return modes[0]
