"""A pretrained text encoder, built as its files tell transformers and sentence-transformers to."""

import base64
import dataclasses
from typing import Any

import keras

from tfdpsc.data.schema import Schema
from tfdpsc.models.hub import Snapshot
from tfdpsc.models.layers.sentencepiece import WORD_START, SentencePiece
from tfdpsc.models.layers.table_encoder import TableEncoder
from tfdpsc.models.layers.text_encoder import POOLINGS, TextEncoder
from tfdpsc.models.layers.tokenizer import Tokenizer
from tfdpsc.models.layers.wordpiece import CONTINUATION, WordPiece
from tfdpsc.models.pretrained import HubWeights

_SENTENCE_FILES = ("modules.json", "sentence_bert_config.json")
_SIGNS_OF_SENTENCES = (*_SENTENCE_FILES, "config_sentence_transformers.json", "1_Pooling")
_BERT_TOKENIZERS = ("BertTokenizer", "DistilBertTokenizer")
_UNSUPPORTED = "its tokenizer is not BERT's WordPiece or XLM-RoBERTa's SentencePiece"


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
            if not snapshot.has(file):
                raise snapshot.incomplete(file)
    prompt, first = _prompt(snapshot), _first_position(snapshot)
    pooling, (tokenizer, ends) = _pooling(snapshot, prompt), tokenizer_of(snapshot)
    weights = HubWeights(snapshot)
    tokens = weights["embeddings.word_embeddings.weight"]
    positions = weights["embeddings.position_embeddings.weight"]
    positions = positions[first : first + tokenizer.most_tokens + 2]
    if (segments := "embeddings.token_type_embeddings.weight") in weights:
        positions = positions + weights[segments][0]  # A lone text is all of the first segment.
    size, width = tokens.shape
    encoder = TextEncoder(
        tokenizer, weights.blocks(), size, width, ends, pooling, prompt, name="encoder"
    )
    values = [tokens, positions, *weights.pair("embeddings.LayerNorm")]
    for variable, value in zip(
        [encoder.tokens, encoder.positions, *encoder.norm], values, strict=True
    ):
        variable.assign(value)
    encoder.trainable = False
    return encoder


def _first_position(snapshot: Snapshot) -> int:
    """RoBERTa numbers its positions from after the id of its padding."""
    config = snapshot.config
    return config.get("pad_token_id", 1) + 1 if config["model_type"] == "xlm-roberta" else 0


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
    if "unk_id" not in described["model"]:
        return _wordpiece(snapshot, described, settings, sentences, limits)
    if sentences.get("do_lower_case"):
        raise snapshot.refusal("it lowers the case before SentencePiece, which is not supported")
    return _sentencepiece(snapshot, described, limits)


def _from_vocabulary(snapshot: Snapshot, settings: dict[str, Any]) -> dict[str, Any]:
    """Returns the tokenizer.json that `transformers` makes of BERT's vocab.txt."""
    if (
        settings.get("tokenizer_class", "BertTokenizer").removesuffix("Fast")
        not in _BERT_TOKENIZERS
    ):
        raise snapshot.refusal(f"it has no tokenizer.json, and {_UNSUPPORTED}")
    snapshot.fetch("vocab.txt")
    pieces = snapshot.path("vocab.txt").read_text("utf-8").removesuffix("\n").split("\n")
    return {
        "normalizer": {"clean_text": True},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "model": {"vocab": {piece: number for number, piece in enumerate(pieces)}},
    }


def _wordpiece(
    snapshot: Snapshot,
    described: dict[str, Any],
    settings: dict[str, Any],
    sentences: dict[str, Any],
    limits: dict[str, Any],
) -> tuple[Tokenizer, list[int]]:
    model, normalizer = described["model"], described["normalizer"] or {}
    if not (
        model.get("continuing_subword_prefix", CONTINUATION) == CONTINUATION
        and described["pre_tokenizer"] == {"type": "BertPreTokenizer"}
        and normalizer.get("clean_text")
    ):
        raise snapshot.refusal(_UNSUPPORTED)
    lowercase = settings.get("do_lower_case", normalizer.get("lowercase", True))
    strip_accents = settings.get("strip_accents", normalizer.get("strip_accents"))
    tokenizer = WordPiece.of(
        model["vocab"],
        lowercase=lowercase or sentences.get("do_lower_case", False),
        strip_accents=lowercase if strip_accents is None else strip_accents,
        splits_chinese=settings.get(
            "tokenize_chinese_chars", normalizer.get("handle_chinese_chars", True)
        ),
        longest_word=model.get("max_input_chars_per_word", 100),
        unknown=model["vocab"][model.get("unk_token", "[UNK]")],
        **limits,
    )
    return tokenizer, [model["vocab"]["[CLS]"], model["vocab"]["[SEP]"]]


def _sentencepiece(
    snapshot: Snapshot, described: dict[str, Any], limits: dict[str, Any]
) -> tuple[Tokenizer, list[int]]:
    model, normalizer, splitter = (
        described[part] or {} for part in ("model", "normalizer", "pre_tokenizer")
    )
    # Steps that only tidy white space change nothing here, as every text is tidied.
    steps = [
        step
        for step in normalizer.get("normalizers", [normalizer])
        + splitter.get("pretokenizers", [splitter])
        if step.get("type") not in ("Strip", "WhitespaceSplit")
        and step.get("pattern") != {"Regex": " {2,}"}
    ]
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


def _prompt(snapshot: Snapshot) -> str:
    """Returns what sentence-transformers puts before every text."""
    config = _sentence_settings(snapshot, "config_sentence_transformers.json")
    return config["prompts"][name] if (name := config.get("default_prompt_name")) else ""


def _pooling(snapshot: Snapshot, prompt: str) -> str:
    """Follows sentence-transformers, which takes the mean where a model names no pooling."""
    modes = ["mean"]
    for module in snapshot.read("modules.json", []):
        kind = module["type"].rpartition(".")[2]
        if kind == "Pooling":
            config = snapshot.read(f"{module['path']}/config.json")
            if prompt and not config.get("include_prompt", True):
                raise snapshot.refusal("it pools without its prompt, which is not supported")
            chosen = [key for key, on in config.items() if key.startswith("pooling_mode_") and on]
            # Newer files name the mode. Older ones have a switch such as pooling_mode_cls_token.
            modes = keras.tree.flatten(
                config.get("pooling_mode") or [key.split("_")[2] for key in chosen]
            )
        elif kind not in ("Transformer", "Normalize"):
            raise snapshot.refusal(f"its {kind} module is not supported")
    if len(modes) != 1 or modes[0] not in POOLINGS:
        raise snapshot.refusal(f"it pools by {' and '.join(modes)}, which is not supported")
    return modes[0]
