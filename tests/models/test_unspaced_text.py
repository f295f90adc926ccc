"""The hashed n-grams on scripts that have no spaces between their words."""

import keras
import numpy as np
import pytest

from tfdpsc.data.schema import Column, Schema
from tfdpsc.models.layers.table_encoder import TEXT_NORM, TableEncoder, hashed_ngrams

SENTENCES = {
    "Thai": "บัตร ของ ฉัน ยัง ไม่ มา",
    "Lao": "ບັດ ຂອງ ຂ້ອຍ ຍັງ ບໍ່ ມາ",
    "Khmer": "កាត របស់ ខ្ញុំ មិន ទាន់ មក",
    "Burmese": "ကတ် မ ရောက် သေး ဘူး",
    "Chinese": "我 的 卡 还 没有 到",
    "Japanese": "カード が まだ 届き ません",
}


@pytest.mark.parametrize("script", SENTENCES)
def test_the_same_words_are_recognised_in_any_order(script):
    words = SENTENCES[script].split()
    texts = ["".join(words), " ".join(words), "".join(reversed(words))]
    joined, spaced, reordered = hashed_ngrams(np.array(texts, object)).numpy() / TEXT_NORM
    np.testing.assert_allclose(joined, spaced, atol=1e-6)
    assert joined @ reordered > 0.8


def test_a_stored_model_keeps_the_features_that_it_was_trained_on():
    layer = TableEncoder(Schema("table", ("a", "b"), columns=(Column("note", "note", "text"),)))
    stored = keras.saving.serialize_keras_object(layer)
    rows = {"note": np.array(["ยังไม่มา", "my card, 我的卡"], object)}
    today = keras.saving.deserialize_keras_object(stored)(rows).numpy()
    np.testing.assert_array_equal(today, layer(rows))
    del stored["config"]["text_edition"]
    earlier = keras.saving.deserialize_keras_object(stored)(rows).numpy()
    assert np.flatnonzero(earlier[0]).tolist() == [565, 748, 773, 2536, 2582, 3471, 3549, 4019]
    np.testing.assert_array_equal(earlier[1], today[1])
