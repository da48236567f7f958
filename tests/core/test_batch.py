import torch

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
