import pytest
import timm
import torch
from pin_support import DETECTOR, samples_with_boxes
from training_support import train

import visgraft
from visgraft.config.schema import OptimSettings
from visgraft.tasks.optimizers import weight_decay_for
from visgraft.training.ema import Ema


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("adamw", {}, 0.05),
        ("torch.optim:AdamW", {"amsgrad": True}, 0.05),
        ("torch.optim:Adam", {"decoupled_weight_decay": True}, 0.05),
        ("timm.optim:Lion", {}, 0.05),
        ("timm.optim:AdaBelief", {}, 0.05),
        ("timm.optim:AdaBelief", {"decoupled_decay": False}, 0),
        ("torch.optim:Adam", {}, 0),
        ("torch.optim:NAdam", {}, 0),
        ("torch.optim:RAdam", {}, 0),
        ("torch.optim:RMSprop", {}, 0),
        ("torch.optim:Adagrad", {}, 0),
        ("torch.optim:Adadelta", {}, 0),
        ("torch.optim:LBFGS", {}, 0),
        ("torch.optim:SGD", {}, 1e-4),
    ],
)
def test_only_an_optimiser_that_decouples_the_decay_gets_adamws(name, options, expected):
    assert weight_decay_for(OptimSettings(name=name, options=options), 0.05) == expected


def test_the_recipes_give_adam_no_decay_unless_it_is_asked_for(photos, tmp_path):
    adam = ("optim.name=torch.optim:Adam", "epochs=0")
    train(photos, tmp_path / "a", *adam)
    train(photos, tmp_path / "b", *adam, "optim.weight_decay=0.01")
    boxes = samples_with_boxes(6)
    visgraft.train(boxes, config={"model": DETECTOR}, weights=False, image_size=32, out=tmp_path / "c", overrides=adam)
    assert [visgraft.load_config(tmp_path / run / "config.yaml").optim.weight_decay for run in "abc"] == [0, 0.01, 0]


@torch.no_grad()
def test_an_averaged_twin_forgets_the_attention_biases_that_it_has_cached():
    model = timm.models.tiny_vit.Attention(8, 4, 2, resolution=(2, 2))
    ema, tokens = Ema(model, 0.5), torch.randn(1, 4, 8)
    for step in range(2):
        model.attention_biases.normal_()
        ema.update(0)
        ema.module.eval(), model.eval()
        torch.testing.assert_close(ema.module(tokens), model(tokens), msg=f"step {step}")
        model.train()
