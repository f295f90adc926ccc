"""The guide's Python blocks, as they are written."""

import numpy as np
import pytest

from tests.end_to_end.test_docs import blocks

PAGE = "docs/guides/keras.md"


@pytest.mark.slow
def test_the_three_ports_learn(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": __name__}
    exec(compile("\n".join(blocks(PAGE, "python")), PAGE, "exec"), names)
    held_out, new = names["held_out"], names["messages"](200)

    def accuracy(classifier, x, labels):
        answered = np.array(classifier.classes)[classifier.predict(x).top_class]
        return np.mean(answered == np.concatenate(labels).astype(str))

    found = [
        accuracy(names["pictures"], held_out, [y for _, y in held_out]),
        accuracy(names["texts"], new, [y.numpy().astype("S") for _, y in new]),
        accuracy(names["forms"], names["x"], [names["y"]]),
    ]
    assert min(found) > 0.7
