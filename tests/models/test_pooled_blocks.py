import pytest
import torch

from visgraft import VisgraftError, build_model


def test_the_head_reads_the_class_token_and_the_mean_patch_of_each_block():
    plain = build_model("test_vit", weights=False, num_classes=3, image_size=32).eval()
    pooled = build_model("test_vit", plain.state_dict(), 4, image_size=32, options={"pooled_blocks": [1, 5]}).eval()
    assert pooled.state_dict().keys() == plain.state_dict().keys()
    images, seen = torch.rand(2, 3, 32, 32), []
    for number in (1, 5):
        plain.blocks[number].register_forward_hook(lambda _, __, tokens: seen.append(plain.norm(tokens)))
    plain(images)
    features = torch.cat([part for tokens in seen for part in (tokens[:, 0], tokens[:, 1:].mean(1))], dim=1)
    torch.testing.assert_close(pooled(images), pooled.head(features))


@pytest.mark.parametrize(
    ("name", "blocks", "cause"),
    [("test_resnet", [1], "plain ViTs"), ("test_vit", [2, 1], "rising"), ("test_vit", [6], "from 0 to 5")],
)
def test_what_cannot_be_pooled_is_refused(name, blocks, cause):
    with pytest.raises(VisgraftError, match=cause):
        build_model(name, weights=False, options={"pooled_blocks": blocks})
