import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from visgraft import Sample
from visgraft.augment.captions import swap_left_right

PIXELS = np.zeros((1, 1, 3), np.uint8)
OPPOSITES = {"left": "right", "Right": "Left", "LEFT": "RIGHT", "leftmost": "rightmost", "top_right": "top_left"}
OPPOSITES |= {word: word for word in ("bright", "leftover", "rights", "cleft", "éleft", "cat", "🐈")}


@given(st.lists(st.sampled_from(list(OPPOSITES)), min_size=1, max_size=8), st.sampled_from([" ", ", ", "-", "/"]))
def test_whole_words_are_swapped_and_every_span_keeps_its_word(words, gap):
    starts = [len(gap.join([*words[:position], ""])) for position in range(len(words))]
    spans = [(start, start + len(word)) for start, word in zip(starts, words, strict=True)]
    extras = {"tokens_negative": spans, "tokens_positive_eval": [spans, []], "pair": (5, 9)}
    sample = Sample("a", PIXELS, text=gap.join(words), spans=[spans], extras=extras)
    flipped = swap_left_right(sample)
    expected = [OPPOSITES[word] for word in words]
    assert flipped.text == gap.join(expected) and flipped.extras["pair"] == (5, 9)
    for moved in (flipped.spans[0], flipped.extras["tokens_negative"], flipped.extras["tokens_positive_eval"][0]):
        assert [flipped.text[start:stop] for start, stop in moved] == expected
    back = swap_left_right(flipped)
    assert (back.text, back.spans, back.extras) == (sample.text, sample.spans, extras)


@pytest.mark.parametrize(("answer", "expected"), [("left", "right"), ("yes", "yes"), (3, 3)])
def test_an_answer_in_words_follows(answer, expected):
    sample = Sample("a", PIXELS, text="Which side is the cup on?", extras={"answer": answer})
    assert swap_left_right(sample).extras == {"answer": expected}
