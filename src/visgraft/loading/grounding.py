"""From the captions and character spans of a batch to the token maps of an MDETR or GLIP loss."""

import reprlib
from dataclasses import dataclass, replace
from operator import index as as_integer
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from visgraft.core.batch import Batch
from visgraft.core.checks import whole_number
from visgraft.core.console import log
from visgraft.core.errors import ConfigError, DataError, first_few
from visgraft.core.padding import stack_values
from visgraft.core.sample import EVAL_SPANS


def ground(batch: Batch, tokenizer: Any, *, max_tokens: int = 256, strict: bool = False) -> Batch:
    """The batch with `positive_map`, `positive_map_eval` and `answers` filled in. Call it after any augmentation.

    Args:
        batch: Each target has "boxes", "text" and "spans", or MDETR's "caption" and "tokens_positive".
        tokenizer: A fast Hugging Face tokenizer: the one that the model reads the captions with.
        max_tokens: The columns of the maps. A longer caption is cut, as `truncation=True` cuts it.
        strict: Raise, and not only warn, about a span that has no token or loses some to that cut.
    """
    max_tokens = whole_number("max_tokens", max_tokens, 1)
    _check_tokenizer(tokenizer)
    if batch.targets is None and len(batch):
        raise DataError("the batch has no targets, so it has no captions. Give it grounding data.")
    targets = batch.targets or []
    captions = _tokenize(batch.keys, targets, tokenizer, max_tokens)
    problems: list[str] = []

    def joined(spans: list[Any]) -> torch.Tensor:
        maps = [caption.mark(rows, max_tokens, problems) for caption, rows in zip(captions, spans, strict=True)]
        return torch.from_numpy(np.concatenate([np.zeros((0, max_tokens), np.float32), *maps])).to(batch.images.device)

    positive = joined([_box_spans(key, target) for key, target in zip(batch.keys, targets, strict=True)])
    has_eval = any(EVAL_SPANS in target for target in targets)
    positive_eval = joined([target.get(EVAL_SPANS, ()) for target in targets]) if has_eval else None
    if problems:
        message = (
            f"{first_few(dict.fromkeys(problems), 3)}. Correct the spans, or raise max_tokens if a caption is cut."
        )
        if strict:
            raise DataError(message)
        log.warning("%s", message)
    return replace(batch, positive_map=positive, positive_map_eval=positive_eval, answers=_stack_answers(batch))


@dataclass(frozen=True)
class _Caption:
    """`offsets` is (tokens, 2): each token's character range, and (0, 0) for a special one."""

    key: str
    text: str
    offsets: NDArray[np.int64]

    def mark(self, rows: Any, max_tokens: int, problems: list[str]) -> NDArray[np.float32]:
        """A row for each list of spans, with 1 at the tokens that overlap any of them."""
        rows = self._checked(rows)
        marks = np.zeros((len(rows), max_tokens), np.float32)
        # Only a caption that fills every column can have been cut.
        read = self.offsets.max(initial=0) if len(self.offsets) >= max_tokens else len(self.text)
        for row, spans in zip(marks, rows, strict=True):
            for start, stop in spans:
                # Some tokenizers count a space as part of the next word, which must not be marked for it.
                words = self.text[start:stop].rstrip()
                end = start + len(words)
                tokens = np.flatnonzero((self.offsets[:, 0] < end) & (self.offsets[:, 1] > start) & bool(words))
                row[tokens] = 1
                if (is_cut := bool(words) and end > read) or not len(tokens):
                    cause = f"runs past the {max_tokens} tokens that are kept" if is_cut else "maps to no token"
                    quoted = reprlib.repr(self.text[start:stop])
                    problems.append(f"the span [{start}, {stop}] ({quoted}) of sample {self.key} {cause}")
        return marks

    def _checked(self, rows: Any) -> list[list[tuple[int, int]]]:
        try:
            checked = [[(as_integer(start), as_integer(stop)) for start, stop in spans] for spans in rows]
            if all(0 <= start <= stop for spans in checked for start, stop in spans):
                return checked
        except (TypeError, ValueError):
            pass
        raise DataError(
            f"sample {self.key} has the spans {reprlib.repr(rows)}. "
            "Give a list of [start, end] character ranges for each box or phrase, such as [[[0, 3], [8, 11]]]."
        )


def _check_tokenizer(tokenizer: Any) -> None:
    if not getattr(tokenizer, "is_fast", False):
        raise ConfigError(
            f"a {type(tokenizer).__name__} cannot tell which characters a token has. "
            'Give a fast Hugging Face tokenizer, such as AutoTokenizer.from_pretrained("FacebookAI/roberta-base").'
        )
    for setting in ("padding_side", "truncation_side"):
        if getattr(tokenizer, setting) != "right":
            raise ConfigError(f'the maps count tokens from the left, so set the tokenizer\'s {setting} to "right".')


def _tokenize(keys: list[str], targets: list[dict[str, Any]], tokenizer: Any, max_tokens: int) -> list[_Caption]:
    if max_tokens <= (special := tokenizer.num_special_tokens_to_add()):
        raise ConfigError(f"max_tokens is {max_tokens}, and special tokens take {special}. Give a larger number.")
    texts: list[Any] = [target.get("text", target.get("caption")) for target in targets]
    for key, text in zip(keys, texts, strict=True):
        if not isinstance(text, str):
            raise DataError(f'sample {key} has no caption. Give each target a "text".')
    if not texts:
        return []
    encoded = tokenizer(texts, truncation=True, max_length=max_tokens, return_offsets_mapping=True)
    return [
        _Caption(key, text, np.array(offsets, np.int64).reshape(-1, 2))
        for key, text, offsets in zip(keys, texts, encoded["offset_mapping"], strict=True)
    ]


def _box_spans(key: str, target: dict[str, Any]) -> Any:
    spans = target.get("spans", target.get("tokens_positive", ()))
    if (count := len(target.get("boxes", ()))) != len(spans):
        raise DataError(f"sample {key} has {count} boxes and spans for {len(spans)}. Give one list of spans a box.")
    return spans


def _stack_answers(batch: Batch) -> dict[str, Any]:
    targets, answers = batch.targets or [], dict[str, Any]()
    for name in dict.fromkeys(name for target in targets for name in target if "answer" in name):
        values = [target.get(name) for target in targets]
        # Words have no numbers without the model's own list of answers.
        is_text = any(isinstance(value, str) for value in values) or all(value is None for value in values)
        answers[name] = values if is_text else stack_values(values, name, batch.keys).to(batch.images.device)
    return answers
