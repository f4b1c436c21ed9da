"""Networks for any number of classes, in any order.

One small network reads each class's map with the same weights. Classes learn of each other only
through maxima, which know no order, so permuting the input's classes permutes the output's.
"""

from __future__ import annotations

import itertools
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sitta_sdk.adapters.sizes import resize
from sitta_sdk.heads.slots import (
    FEATURES,
    FLOOR,
    STATISTICS,
    STRIDE,
    Slots,
    slots_of,
    statistics_of,
)
from sitta_sdk.tasks import log_odds


def _convolution(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    layer = nn.Conv2d(inputs, outputs, 3, stride, padding=1)
    nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
    return nn.Sequential(layer, nn.ReLU())


def _perceptron(inputs: int, width: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, outputs))


def _over_classes(features: Tensor, used: Tensor) -> Tensor:
    """The maximum over each image's classes, given back to each of them."""
    by_image = features.permute(0, 2, 3, 1).unflatten(0, used.shape)
    strongest = (by_image * used.to(features.dtype)[..., None, None, None]).amax(1, keepdim=True)
    return strongest.expand_as(by_image).flatten(0, 1).permute(0, 3, 1, 2)


class _Encoder(nn.Module):
    def __init__(self, widths: tuple[int, ...]) -> None:
        super().__init__()
        self.stem = _convolution(FEATURES, widths[0])
        pairs = list(itertools.pairwise(widths))
        self.reduce = nn.ModuleList(_convolution(before, after, 2) for before, after in pairs)
        self.mix = nn.ModuleList(_convolution(2 * after, after) for _, after in pairs)

    def forward(self, slots: Slots) -> list[Tensor]:
        levels = [self.stem(slots.features)]
        for reduce, mix in zip(self.reduce, self.mix, strict=True):
            own = reduce(levels[-1])
            levels.append(own + mix(torch.cat([own, _over_classes(own, slots.used)], dim=1)))
        return levels


def _summary(features: Tensor) -> Tensor:
    return torch.cat([features.mean((2, 3)), features.amax((2, 3))], dim=1)


class UniversalRefiner(nn.Module):
    """A U-Net that adds a correction to each prominent class's logit."""

    widths = (16, 16, 32, 48)
    slots = 12

    def __init__(self) -> None:
        super().__init__()
        self.encoder = _Encoder(self.widths)
        deepest = self.widths[-1]
        self.context = _perceptron(2 * deepest, 64, deepest)
        pairs = list(itertools.pairwise(reversed(self.widths)))
        self.narrow = nn.ModuleList(nn.Conv2d(before, after, 1) for before, after in pairs)
        self.merge = nn.ModuleList(_convolution(after, after) for _, after in pairs)
        self.correction = nn.Conv2d(self.widths[0], 1, 1)
        nn.init.zeros_(self.correction.weight)

    def forward(self, probabilities: Tensor) -> Tensor:
        slots = slots_of(probabilities, self.slots)
        *skips, features = self.encoder(slots)
        features = features + self.context(_summary(features))[..., None, None]
        for narrow, merge, skip in zip(self.narrow, self.merge, reversed(skips), strict=True):
            features = merge(skip + resize(narrow(features), skip.shape[2:]))
        corrections = self.correction(features)[:, 0].unflatten(0, slots.classes.shape)
        corrections = corrections.to(probabilities.dtype) * slots.used[..., None, None]

        classes, size = probabilities.shape[1], probabilities.shape[2:]
        coarse = corrections.new_zeros(len(corrections), classes, *corrections.shape[2:])
        coarse = coarse.scatter(
            1, slots.classes[..., None, None].expand_as(corrections), corrections
        )
        fine = resize(coarse, [side * STRIDE for side in coarse.shape[2:]])
        logits = (probabilities + FLOOR).log() + fine[..., : size[0], : size[1]]
        # Without a branch, so that an exported graph takes any class count.
        is_binary = logits.new_ones(classes).sum() == 1
        return logits - is_binary * (1 - probabilities[:, :1] + FLOOR).log()


class Estimate(NamedTuple):
    """The mIoU (B,), and for each slot (B, K) its IoU and the logit that it was overlooked."""

    miou: Tensor
    ious: Tensor
    overlooked: Tensor
    slots: Slots


class UniversalEstimator(nn.Module):
    """Corrects each predicted class's expected IoU, guesses the missed classes, and averages."""

    widths = (16, 16, 32, 48)
    slots = 16

    def __init__(self) -> None:
        super().__init__()
        self.encoder = _Encoder(self.widths)
        # Each level averaged where the class is, and the deepest one over the whole image.
        inputs = FEATURES + sum(self.widths) + 2 * self.widths[-1]
        self.describe = nn.Sequential(nn.Linear(inputs, 96), nn.ReLU())
        self.describe_statistics = _perceptron(STATISTICS, 96, 96)
        self.trust = nn.Parameter(torch.ones(1))
        self.iou, self.overlooked = _perceptron(2 * 96, 64, 1), _perceptron(2 * 96, 64, 1)
        # For the classes that have no slot.
        self.missed = nn.Linear(96, 1)

    def forward(self, probabilities: Tensor) -> Tensor:
        return self.with_classes(probabilities).miou

    def with_classes(self, probabilities: Tensor) -> Estimate:
        slots = slots_of(probabilities, self.slots)
        statistics, weights = statistics_of(slots), slots.presence * slots.used
        own = self._described_maps(slots) + self.describe_statistics(2 * statistics - 1)
        scene = (own * weights[..., None]).sum(1) / (weights.sum(1, keepdim=True) + 0.1)
        both = torch.cat([own, scene[:, None].expand_as(own)], dim=2)

        expected = log_odds(statistics[..., 0].clamp(1e-3, 0.99))
        ious = (self.trust * expected + self.iou(both)[..., 0]).sigmoid()
        overlooked = self.overlooked(both)[..., 0].to(weights.dtype)
        counted = weights + (slots.used - weights) * overlooked.sigmoid()
        classes = counted.sum(1) + F.softplus(self.missed(scene)[:, 0].to(weights.dtype) - 2)
        return Estimate((ious * weights).sum(1) / classes, ious, overlooked, slots)

    def neutral_additions(self) -> dict[str, Tensor]:
        """The weights that format 1 lacks, set so that they change no estimate."""
        added = {
            name: torch.zeros_like(weight)
            for name, weight in self.state_dict().items()
            if name.startswith(("describe_statistics", "trust", "overlooked"))
        }
        added["overlooked.2.bias"] -= 30
        return added

    def _described_maps(self, slots: Slots) -> Tensor:
        levels, where = self.encoder(slots), slots.features[:, 1:2] + FLOOR**2
        parts = [_summary(levels[-1])]
        for level in (slots.features, *levels):
            if level.shape[2:] != where.shape[2:]:
                where = F.avg_pool2d(where, 2, ceil_mode=True)
            parts.append((level * where).sum((2, 3)) / where.sum((2, 3)))
        return self.describe(torch.cat(parts, dim=1)).unflatten(0, slots.classes.shape)
