from collections import UserDict, namedtuple
from dataclasses import replace

import pytest
import torch
from torch.utils.data import DataLoader
from torch.utils.data._utils.pin_memory import pin_memory

from visgraft import Batch

BATCH = Batch(
    torch.rand(3, 3, 2, 2),
    torch.tensor([2, 0, 1]),
    ["a", "b", "c"],
    torch.full((3, 2), 2),
    [{"boxes": torch.rand(1, 4), "text": "a cat", "more": (torch.rand(1), 7)} for _ in range(3)],
)


def test_to_moves_every_tensor_and_nothing_else():
    moved = BATCH.to("meta")
    target = moved.targets[2]
    assert all(tensor.is_meta for tensor in (moved.images, moved.labels, target["boxes"], target["more"][0]))
    assert (moved.keys, target["text"], target["more"][1]) == (["a", "b", "c"], "a cat", 7)


def test_parts_hold_each_sample_once():
    parts = [BATCH.part(position, 4) for position in range(4)]
    assert [part.keys for part in parts] == [[], ["a"], ["b"], ["c"]]
    assert torch.equal(torch.cat([part.images for part in parts]), BATCH.images)


def test_to_keeps_the_type_of_each_container():
    Pair = namedtuple("Pair", "tensor name")
    target = {"tokens": UserDict(ids=torch.ones(2)), "pair": Pair(torch.ones(1), "a"), "spans": [[(0, 3)]]}
    moved = replace(BATCH, targets=[target] * 3, answers={"answer": torch.ones(3)}).to("meta")
    tokens, pair, spans = moved.targets[0].values()
    assert (type(tokens), type(pair), spans) == (UserDict, Pair, [[(0, 3)]])
    assert tokens["ids"].is_meta and pair.tensor.is_meta and moved.answers["answer"].is_meta
    assert not target["tokens"]["ids"].is_meta


def test_parts_take_their_own_rows_of_the_joined_maps():
    targets = [{"boxes": torch.rand(2, 4)}, {"boxes": torch.rand(0, 4), "tokens_positive_eval": [[], []]}]
    targets.append({"boxes": torch.rand(3, 4), "tokens_positive_eval": [[]]})
    maps = {"positive_map": torch.arange(5), "positive_map_eval": torch.arange(3)}
    batch = replace(BATCH, targets=targets, answers={"answer": torch.tensor([7, 8, 9])}, **maps)
    parts = [batch.part(position, 3) for position in range(3)]
    assert [part.positive_map.tolist() for part in parts] == [[0, 1], [], [2, 3, 4]]
    assert [part.positive_map_eval.tolist() for part in parts] == [[], [0, 1], [2]]
    assert [part.answers["answer"].tolist() for part in parts] == [[7], [8], [9]]


def test_the_pinning_of_a_data_loader_reaches_nested_tensors(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor.to("meta"))
    pinned = pin_memory(BATCH)
    assert pinned.images.is_meta and pinned.targets[0]["more"][0].is_meta and pinned.keys == BATCH.keys


@pytest.mark.cuda
def test_a_data_loader_pins_a_batch():
    (batch,) = DataLoader([BATCH], collate_fn=lambda items: items[0], pin_memory=True)
    assert batch.images.is_pinned() and batch.targets[0]["boxes"].is_pinned()
