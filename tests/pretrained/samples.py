"""The inputs for which `reference.json` holds features."""

import random

import numpy as np

COMMIT = "c0ffee0123" * 4  # Of every tiny model.
TEXTS = [
    "My card still hasn't arrived.",
    "Café crème, naïve Zoë: İstanbul 你好 한국 😀 €5!",
    "",
    "unaffable " * 400,
]

SCRIPTS = [
    "Meine Karte ist noch nicht angekommen, ÄRGERLICH…",
    "Моя карта ещё не пришла.",
    "لم تصل بطاقتي بعد",
    "मेरा कार्ड अभी तक नहीं आया है।",
    "บัตรของฉันยังมาไม่ถึงเลย ทำอย่างไรดี",
    "我的卡还没有到，怎么办？",
    "ｶｰﾄがまだ届きません。１２３ ﬁ 𓀀𓀁",
    "제 카드가 아직 도착하지 않았어요",
    "Thẻ của tôi vẫn chưa đến, cafe\u0301\x01",
    "我的卡还没有到" * 300,
    "",
]


def awkward_texts():
    """Runs of accents, scripts, control characters, and words at and over the longest length."""
    parts = [
        *("my", "My", "card", "Café", "CAFÉ", "cafe\u0301", "un", "aff", "able", "z" * 100, "İ"),
        *("你", "好", "한", "€", "5", "😀", "ß", *"      .,!¿—$_\t\n\x01\u2028\ufffd\u00a0\u0301"),
    ]
    generator = random.Random(0)
    return [*parts, *("".join(generator.choices(parts, k=n % 12)) for n in range(100))]


def pictures():
    """Two pictures of 30 by 40 pixels: waves, and squares with sharp edges."""
    y, x, colour = np.indices((30, 40, 3))
    waves = 127.5 + 127.5 * np.sin(x * (colour + 1) / 9) * np.cos(y / (5 + colour))
    squares = 255 * ((x // (3 + colour) + y // 7) % 2)
    return np.stack([waves, squares]).astype(np.uint8)
