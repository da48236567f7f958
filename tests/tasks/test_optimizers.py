import pytest
import timm
import timm.optim
import torch
from pin_support import DETECTOR, pairs, record_of, samples_with_boxes
from training_support import train

import visgraft
from visgraft.config.schema import OptimSettings
from visgraft.tasks.optimizers import weight_decay_for
from visgraft.training.ema import Ema
from visgraft.training.optimizers import build_optimizer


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


def test_wildcards_spare_what_they_spare_in_timm(tmp_path):
    name, options = "xcit_nano_12_p16_224", {"depth": 1}
    config = {"model": {"name": name, "options": options}, "image_size": 32}
    stored = record_of(pairs(12), tmp_path, config=config, weights=False)["settings"]["optim"]
    model = timm.create_model(name, **options)

    def spared(optimizer):
        return {id(each) for group in optimizer.param_groups if not group["weight_decay"] for each in group["params"]}

    theirs = spared(timm.optim.create_optimizer_v2(model, "adamw", weight_decay=0.05))
    assert spared(build_optimizer(model, OptimSettings(**stored))) == theirs
    # A run of the first release has no such setting, and its checkpoints hold the groups that it had.
    del stored["no_decay"]
    lost = theirs - spared(build_optimizer(model, OptimSettings(**stored)))
    assert lost == {id(model.pos_embed.token_projection.weight)}
