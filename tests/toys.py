"""Small models and images for the tests."""

import functools

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from sitta_sdk import Preprocess, TTASegmenter


def images(batch=1, channels=3, size=(32, 40), seed=0):
    """Smooth blobs with some noise, so that masks have regions."""
    generator = torch.Generator().manual_seed(seed)
    coarse = torch.randn(batch, channels, *[4] * len(size), generator=generator)
    smooth = F.interpolate(coarse, size, mode="bilinear" if len(size) == 2 else "trilinear")
    return 2 * smooth + 0.3 * torch.randn(smooth.shape, generator=generator)


class Toy(nn.Module):
    """`finish` turns the logits into the model's output."""

    def __init__(self, classes=4, channels=3, norm=nn.BatchNorm2d, finish=None):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(0)
            self.body = nn.Sequential(
                nn.Conv2d(channels, 8, 3, padding=1),
                norm(8),
                nn.SiLU(),
                nn.Dropout(0.5),
                nn.Conv2d(8, 8, 3, padding=1),
                norm(8),
                nn.SiLU(),
            )
            self.head = nn.Conv2d(8, classes, 1)
            nn.init.normal_(self.head.weight, std=2)
        self.finish = finish
        self.eval()

    def forward(self, image):
        logits = self.head(self.body(image))
        return logits if self.finish is None else self.finish(logits)


def group_norm(channels):
    return nn.GroupNorm(2, channels)


def calibrated(build, channels=3, size=(64, 64)):
    """An untrained model with real statistics; without them, deep ones give constant scores."""
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        model = build().train()
        for layer in model.modules():
            if isinstance(layer, nn.modules.batchnorm._BatchNorm):
                layer.momentum = None
        model(0.7 * images(8, channels, size, seed=9) + 0.5)
    return model.eval()


def sparse_scene():
    """A model, and an image that shows few of its classes and shifts its statistics a little."""
    model, image = Toy(21), 0.7 * images(size=(64, 64), seed=9) + 0.5
    with torch.no_grad():
        model.head.bias[:2] += 12
        model.train().body[3].eval()
        for _ in range(80):
            model(image)
    return model.eval(), 0.85 * image


def wrapped(method="pl", model=None, **options):
    """A wrapper that takes photos."""
    preprocess = Preprocess(mean=0.5, std=0.1)
    return TTASegmenter(model or Toy(), method, **{"preprocess": preprocess} | options)


def photo(seed=0, size=(32, 40)):
    pixels = images(size=size, seed=seed)[0].permute(1, 2, 0) * 25 + 128
    return pixels.clamp(0, 255).byte().numpy()


@functools.cache
def labelled(count=6):
    """Photos with the masks that the toy model gives them."""
    source = wrapped("none")
    photos = [photo(seed) for seed in range(count)]
    return [(each, source.predict(each).mask[0].numpy().astype(np.uint8)) for each in photos]
