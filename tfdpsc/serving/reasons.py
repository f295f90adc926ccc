"""The reasons for each row's answer or rejection. They come from the model, and spend nothing."""

import dataclasses
import re
import string
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tfdpsc.data import cells
from tfdpsc.data.records import Dataset
from tfdpsc.data.schema import ModelInputs, Schema
from tfdpsc.errors import InputError
from tfdpsc.evaluation.effects import Effects, Inputs
from tfdpsc.models.input_spec import checked
from tfdpsc.selection.rules import Decision, Rule, rule_of
from tfdpsc.serving import signatures
from tfdpsc.serving.predictions import Predictions, PushedVersion
from tfdpsc.training.features import input_blocks

NONE = "no reasons: only tables and texts have them"
_MOST_REASONS, _MOST_WORDS, _LONGEST_CELL = 3, 100, 40
_LEAST_SHARE = 0.05
_LEAST_MOVE = 0.01  # Of the log-odds. A slope over less would be mostly rounding.
_TEXTS_AT_ONCE = 1024
_UNSPACED = "\u3040-\u9fff\uac00-\ud7af"  # Each character of these scripts is a word.
# Not \w, which leaves out the vowel marks of many scripts.
_SIGNS = re.escape(string.punctuation.replace("'", "") + "“”«»–—…¿¡。、，！？।")
_WORD = re.compile(rf"[{_UNSPACED}]|[^\s{_SIGNS}{_UNSPACED}]+")


def of_version(model: PushedVersion, data: Dataset, answers: Predictions) -> np.ndarray:
    """Returns the reasons for a pushed version's answers, in words."""
    if model.schema.columns and signatures.LOGITS not in model.session.signatures:
        raise InputError(
            f"Version {model.folder.name} was exported without what --explain needs. "
            "`tfdpsc export` pushes the same model with it, and spends nothing."
        )

    def logits_of(inputs: Inputs) -> np.ndarray:
        return model.session.run(signatures.LOGITS, inputs)[signatures.LOGITS]

    rule = rule_of(Decision.from_json(model.report["selection"]))
    return explain(data, answers, rule, logits_of)["reasons"]


def explain(
    data: Dataset, answers: Predictions, rule: Rule, logits_of: Callable[[Inputs], Any]
) -> dict[str, np.ndarray]:
    """Returns the columns of `Classifier.explain`, with an entry for each row of the data.

    Args:
        data: Rows that were read for the model.
        answers: The model's, with blank rows too.
        rule: The one that gave them.
        logits_of: From a table's raw columns to the logits that the rule gets.
    """
    schema, chances = data.declared, answers.probabilities
    first = np.where(answers.accepted, answers.prediction, answers.top_class)
    second = np.where(np.arange(len(schema.classes)) == first[:, None], -1, chances).argmax(axis=1)
    reasons = np.full(len(first), "" if schema.columns else NONE, object)
    faults = np.where(data.is_blank, "the input is empty", "").astype(object)
    shares = np.zeros((len(first), len(schema.columns) + 1))  # The last is the baseline.
    effects = Effects(schema, logits_of) if schema.columns else None

    places, start = np.flatnonzero(~data.is_blank), 0
    for inputs in input_blocks(data.records, schema, to_decide=True):
        block = slice(start, start + len(next(iter(signatures.by_name(inputs).values()))))
        rows, start, x = places[block], block.stop, data.records.take(block).x
        written = {name: np.asarray(x[name]) for name in x} if isinstance(x, dict) else {}
        faults[rows] = _faults(inputs, written, schema)
        if effects is None or not isinstance(inputs, dict):
            continue
        signs = np.subtract(*np.eye(len(schema.classes))[[first[rows], second[rows]]])
        shares[rows], weights = _split(effects, rule, inputs, signs)
        entries: list[list[tuple[str, float]]] = [[] for _ in rows]
        for column, values in zip(schema.columns, shares[rows].T, strict=False):
            if column.type == "text":  # Its words stand in its place.
                prefix = f"{column.name} " * (len(schema.columns) > 1)
                for row, word, move in _word_moves(effects, inputs, column.tensor_name):
                    entries[row].append((f'{prefix}"{_shown(word)}"', move @ weights[row]))
            else:
                for row, cell in enumerate(written[column.name]):
                    entries[row].append((f"{column.name} {_shown(cell)}", values[row]))
        reasons[rows] = list(map(_in_words, entries))

    names = np.array(schema.classes, object)
    for row, (one, other) in enumerate(zip(first, second, strict=True)):
        if faults[row]:
            reasons[row], shares[row] = faults[row], np.nan
        elif not answers.accepted[row]:
            pair = " and ".join(f"{names[k]} ({chances[row, k]:.0%})" for k in (one, other))
            reasons[row] = f"between {pair}" + f"; for {names[one]}: {reasons[row]}" * bool(effects)
        elif effects and len(names) > 2:
            reasons[row] = f"rather than {names[other]}: {reasons[row]}"
    if len(names) == 2:  # One sign for all rows lets them be compared.
        shares *= np.where(first == 1, 1, -1)[:, None]
        first, second = np.ones_like(first), np.zeros_like(first)
    columns = {"reasons": reasons, "for": names[first], "against": names[second]}
    columns |= {"baseline": shares[:, -1]} if effects else {}
    return columns | {
        f"input_{column.name}" if column.name in columns else column.name: values
        for column, values in zip(schema.columns, shares.T, strict=False)
    }


def _split(
    effects: Effects, rule: Rule, inputs: Inputs, signs: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Splits some rows' served log-odds, of the class whose sign is 1 against that whose is −1.

    Returns:
        The shares [rows, columns + 1], with the baseline last. And the weights [rows, classes] that
        turn a move of the logits into a share.
    """

    def served(logits: np.ndarray) -> np.ndarray:
        chances = rule.apply(logits, np.zeros(len(logits)))["probabilities"]
        return np.sum(signs * np.log(np.maximum(chances, 1e-37), dtype=float), axis=1)

    steps = effects.of_rows(inputs)
    moves = steps.sum(axis=1)
    moves += signs * _LEAST_MOVE * (np.abs(np.sum(moves * signs, axis=1)) < _LEAST_MOVE)[:, None]
    # Recalibration stretches the log-odds, and with them every share.
    baseline = served(np.tile(effects.baseline, (len(signs), 1)))
    slopes = (served(effects.baseline + moves) - baseline) / np.sum(moves * signs, axis=1)
    weights = signs * slopes[:, None]
    return np.column_stack([np.einsum("rck,rk->rc", steps, weights), baseline]), weights


def _word_moves(effects: Effects, inputs: Inputs, name: str) -> Iterator[tuple[int, str, Any]]:
    """Yields each row's words, with how far the logits fall when that word is left out."""
    texts, whole = inputs[name], effects.logits(inputs)
    pairs = [
        (row, word)
        for row, text in enumerate(texts)
        for word in list(dict.fromkeys(map(str.lower, _WORD.findall(text))))[:_MOST_WORDS]
    ]
    for start in range(0, len(pairs), _TEXTS_AT_ONCE):
        rows, words = map(list, zip(*pairs[start : start + _TEXTS_AT_ONCE], strict=True))
        shortened = np.array(list(map(_without, texts[rows], words)), object)
        logits = effects.logits(signatures.taken(inputs, rows) | {name: shortened})
        yield from zip(rows, words, whole[rows] - logits, strict=True)


def _in_words(entries: list[tuple[str, float]]) -> str:
    largest = sorted(entries, key=lambda entry: -abs(entry[1]))[:_MOST_REASONS]
    listed = (f"{name} ({share:+.1f})" for name, share in largest if abs(share) >= _LEAST_SHARE)
    return "; ".join(listed) or "nothing stands out"


def _without(text: str, word: str) -> str:
    return _WORD.sub(lambda match: "" if match[0].lower() == word else match[0], text)


def _shown(cell: str) -> str:
    return "missing" if cells.is_missing(cell) else cell[:_LONGEST_CELL]


def _faults(inputs: ModelInputs, written: Inputs, schema: Schema) -> np.ndarray:
    """Says what rejects each row whatever the model makes of it, and names the cell if one does."""

    def words(tensors: Any, part: Schema) -> np.ndarray:
        faults = checked(tf.nest.map_structure(tf.constant, tensors), part)[1]
        return np.select(np.broadcast_arrays(*faults.values()), list(faults), "").astype(object)

    faults = words(inputs, schema)
    rows = np.flatnonzero((faults != "") & (faults != "is empty"))
    faults[faults != ""] = "the input " + faults[faults != ""]
    for column in reversed(schema.columns) if rows.size and isinstance(inputs, dict) else ():
        alone = dataclasses.replace(schema, columns=(column,), rejects_empty_rows=False)
        of_cells = words({column.tensor_name: inputs[column.tensor_name][rows]}, alone)
        for row, fault in zip(rows[of_cells != ""], of_cells[of_cells != ""], strict=True):
            faults[row] = f"{column.name} {written[column.name][row][:_LONGEST_CELL]!r} {fault}"
    return faults
