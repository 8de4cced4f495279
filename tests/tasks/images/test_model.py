import pytest
import torch

import odeformer as of


@pytest.mark.parametrize("tokenizer", ["conv", "patch"])
@pytest.mark.parametrize("size", [(8, 8), (28, 28), (33, 61), (1, 5)])
def test_tokens_enter_the_solve_at_unit_scale(tokenizer, size):
    model = of.ImageClassification(5, list(size), tokenizer=tokenizer, rotary=None).model
    images = torch.rand(2, 3, *size)
    tokens = model.embed(images)
    assert 0.8 < tokens.std() < 1.25
    assert tokens.shape[1] <= 65
    assert model(images).shape == (2, 5)


@pytest.mark.parametrize(
    ("images", "message"),
    [(torch.rand(2, 8, 8, 3), "channels=3, 8, 8"), (torch.ones(2, 3, 8, 8).byte(), "by 255")],
)
def test_wrong_images_are_named(images, message):
    with pytest.raises(ValueError, match=message):
        of.ImageClassification(5, 8)(images)
