import json
import re
from dataclasses import replace
from itertools import accumulate

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from visgraft import Sample, VisgraftError, open_dataset
from visgraft.augment.captions import swap_left_right
from visgraft.core.padding import collate
from visgraft.loading.grounding import ground

PIXELS = np.zeros((2, 2, 3), np.uint8)


def word_tokenizer(splitter=None, **options):
    """A token a word, between two special ones."""
    words = Tokenizer(models.WordLevel({"?": 0, "<s>": 1, "</s>": 2}, unk_token="?"))
    words.pre_tokenizer = splitter or pre_tokenizers.Whitespace()
    words.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=[("<s>", 1), ("</s>", 2)])
    return PreTrainedTokenizerFast(tokenizer_object=words, **options)


def captioned(text, spans, key="a", **extras):
    return Sample(key, PIXELS, boxes=np.ones((len(spans), 4), np.float32), text=text, spans=spans, extras=extras)


def marked(token_map):
    return [row.nonzero().flatten().tolist() for row in token_map]


def test_rows_are_joined_and_answers_stacked():
    samples = [
        captioned("a red cup", [[(2, 9)], [(0, 1), (7, 8)]], answer=3, answer_text="red"),
        captioned("nothing", [], answer=np.int64(4), tokens_positive_eval=[[(0, 7)], []]),
        captioned("the dog", [[(4, 7)]], answer=torch.tensor(5), answer_text="no"),
    ]
    batch = ground(collate(samples), word_tokenizer(), strict=True)
    assert (batch.positive_map.shape, batch.positive_map.dtype) == ((3, 256), torch.float32)
    assert marked(batch.positive_map) == [[2, 3], [1, 3], [2]] and batch.positive_map.unique().tolist() == [0, 1]
    assert marked(batch.positive_map_eval) == [[1], []]
    assert (batch.answers["answer"].tolist(), batch.answers["answer_text"]) == ([3, 4, 5], ["red", None, "no"])
    assert marked(batch.part(2, 3).positive_map) == [[2]]
    assert ground(batch.part(0, 4), word_tokenizer()).positive_map.shape == (0, 256)


def test_targets_may_have_the_names_that_mdetr_uses():
    target = {"boxes": torch.ones(1, 4), "caption": "the dog", "tokens_positive": [[[4, 7]]]}
    batch = ground(collate([(PIXELS, target)]), word_tokenizer())
    assert (marked(batch.positive_map), batch.positive_map_eval, batch.answers) == ([[2]], None, {})


def test_a_trailing_space_does_not_mark_the_next_word():
    batch = ground(collate([captioned("a red cup", [[(2, 6)]])]), word_tokenizer(pre_tokenizers.Metaspace()))
    assert marked(batch.positive_map) == [[2]]


@pytest.mark.parametrize(
    ("span", "cause", "tokens"),
    [
        ((1, 2), "maps to no token", []),
        ((3, 3), "maps to no token", []),
        ((40, 45), "maps to no token", []),
        ((10, 14), "runs past the 5 tokens", []),
        ((6, 14), "runs past the 5 tokens", [3]),
    ],
)
def test_a_span_without_its_tokens_is_reported(caplog, span, cause, tokens):
    batch = collate([captioned("a red cup here", [[span]], key="cup.jpg")])
    assert marked(ground(batch, word_tokenizer(), max_tokens=5).positive_map) == [tokens]
    assert f"of sample cup.jpg {cause}" in caplog.text
    with pytest.raises(VisgraftError, match=rf"\[{span[0]}, {span[1]}\] .* {cause}"):
        ground(batch, word_tokenizer(), max_tokens=5, strict=True)


@pytest.mark.parametrize(
    ("items", "message"),
    [
        ([(PIXELS, 1)], "no targets"),
        ([captioned(None, [[(0, 1)]])], "no caption"),
        ([captioned("a", [(0, 1)])], "character ranges for each box"),
        ([captioned("a", [[(1, 0)]])], "character ranges for each box"),
        ([replace(captioned("a", [[]]), spans=None)], "1 boxes and spans for 0"),
        ([captioned("a", [], answer=1), captioned("a", [], key="b")], "answer of sample b is None"),
        ([captioned("a", [], answer=1), captioned("a", [], answer=[1, 2])], "one shape"),
    ],
)
def test_bad_targets_are_named(items, message):
    with pytest.raises(VisgraftError, match=message):
        ground(collate(items), word_tokenizer())


def test_a_tokenizer_that_would_misplace_the_marks_is_refused():
    for tokenizer, message in [("roberta-base", "fast Hugging Face"), (word_tokenizer(padding_side="left"), "right")]:
        with pytest.raises(VisgraftError, match=message):
            ground(collate([captioned("a", [])]), tokenizer)


def expected_tokens(tokenizer, caption, spans, flip):
    """Flag the characters of the spans, carry the flags through the flip, and lay the tokens' own text over them."""
    flags = [any(start <= position < stop for start, stop in spans) for position in range(len(caption))]
    opposite = {"left": "right", "right": "left", "leftmost": "rightmost", "rightmost": "leftmost"} if flip else {}
    text, flagged = "", []
    for piece in re.finditer(r"[A-Za-z]+|.", caption, re.DOTALL):
        own, word = flags[piece.start() : piece.end()], opposite.get(piece[0], piece[0])
        assert word == piece[0] or len(set(own)) == 1
        for character, flag in zip(word, own if word == piece[0] else own[:1] * len(word), strict=True):
            text += character
            flagged += [flag and character != " "] * len(character.encode())
    # Each character of a byte-level token stands for one byte.
    edges = [0, *accumulate(map(len, tokenizer.tokenize(text)))]
    assert edges[-1] == len(flagged)
    return text, [number for number in range(1, len(edges)) if any(flagged[edges[number - 1] : edges[number]])]


@pytest.mark.hub
@pytest.mark.parametrize("flip", [False, True])
def test_roberta_marks_exactly_the_tokens_of_every_refdrone_span(shared_data, flip):
    (path,) = (shared_data / "grounding").glob("*.json")
    document, dataset = json.loads(path.read_text()), open_dataset(path)
    tokenizer = AutoTokenizer.from_pretrained("FacebookAI/roberta-base")
    spans = {image["id"]: [] for image in document["images"]}
    for entry in document["annotations"]:
        if not entry["empty"]:
            spans[entry["image_id"]].append(tuple(map(tuple, entry["tokens_positive"])))
    samples, expected, changed = [], [], 0
    for index, image in enumerate(document["images"]):
        stated = dataset.annotation(index)
        sample = captioned(stated.text, stated.spans, dataset.key(index), tokens_positive_eval=stated.spans)
        samples.append(swap_left_right(sample) if flip else sample)
        truth = {each: expected_tokens(tokenizer, image["caption"], each, flip) for each in {(), *spans[image["id"]]}}
        assert samples[-1].text == truth[()][0]
        expected += [truth[each][1] for each in spans[image["id"]]]
        changed += samples[-1].text != image["caption"]
    batch = ground(collate(samples), tokenizer, strict=True)
    assert (len(batch), len(expected), changed > 800) == (3432, 11949, flip)
    assert marked(batch.positive_map) == expected and torch.equal(batch.positive_map_eval, batch.positive_map)
