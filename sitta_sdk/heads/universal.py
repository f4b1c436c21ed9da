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

_STRIDE = 4
_FEATURES = 8
_FLOOR = 1e-4


class Slots(NamedTuple):
    """The K most prominent classes of each image, which bounds the cost at any class count.

    Attributes:
        classes: (B, K) their indices.
        used: (B, K) 0 for a class that ties with one left out, so that order cannot break ties.
        presence: (B, K) near 1 for a class that wins some pixel.
        features: (B·K, 8, H/4, W/4).
    """

    classes: Tensor
    used: Tensor
    presence: Tensor
    features: Tensor


def slots_of(probabilities: Tensor, most: int) -> Slots:
    # What no class claims: the background of a single channel, and nothing after a softmax.
    rest = (1 - probabilities.sum(1, keepdim=True)).clamp_min(0)
    top = torch.maximum(probabilities.amax(1, keepdim=True), rest)
    lead = (probabilities / top).amax((2, 3))
    prominence = F.pad(lead + probabilities.mean((2, 3)), (0, 1), value=-1.0).detach()
    ranked = prominence.topk(torch.sym_min(most, probabilities.shape[1]) + 1)
    index, used = ranked.indices[:, :-1], ranked.values[:, :-1] > ranked.values[:, -1:]

    fine = probabilities[torch.arange(len(index), device=index.device)[:, None], index]
    own, certainty = _pooled(fine), _pooled(top)
    # A smooth stand-in for the argmax, so that gradients reach the segmenter.
    won = _pooled((fine / top).square().square().square().square())
    peak = F.max_pool2d(fine, _STRIDE, ceil_mode=True)
    area = (won.mean((2, 3), keepdim=True) + _FLOOR).log() / 4 + 1
    highest = peak.amax((2, 3), keepdim=True)
    logs = (own + _FLOOR).log() / 4 + 1, (1.01 - certainty).log() / 2 + 1
    maps = torch.broadcast_tensors(own, won, peak, certainty, *logs, area, highest)
    features = torch.stack(maps, dim=-1).flatten(0, 1).permute(0, 3, 1, 2)
    return Slots(index, used.to(fine.dtype), lead.gather(1, index) ** 32, features)


def _pooled(maps: Tensor) -> Tensor:
    return F.avg_pool2d(maps, _STRIDE, ceil_mode=True)


def _convolution(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    layer = nn.Conv2d(inputs, outputs, 3, stride, padding=1)
    nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
    return nn.Sequential(layer, nn.ReLU())


def _over_classes(features: Tensor, used: Tensor) -> Tensor:
    """The maximum over each image's classes, given back to each of them."""
    by_image = features.permute(0, 2, 3, 1).unflatten(0, used.shape)
    strongest = (by_image * used.to(features.dtype)[..., None, None, None]).amax(1, keepdim=True)
    return strongest.expand_as(by_image).flatten(0, 1).permute(0, 3, 1, 2)


class _Encoder(nn.Module):
    def __init__(self, widths: tuple[int, ...]) -> None:
        super().__init__()
        self.stem = _convolution(_FEATURES, widths[0])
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
        self.context = nn.Sequential(nn.Linear(2 * deepest, 64), nn.ReLU(), nn.Linear(64, deepest))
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
        fine = resize(coarse, [side * _STRIDE for side in coarse.shape[2:]])
        logits = (probabilities + _FLOOR).log() + fine[..., : size[0], : size[1]]
        # Without a branch, so that an exported graph takes any class count.
        is_binary = logits.new_ones(classes).sum() == 1
        return logits - is_binary * (1 - probabilities[:, :1] + _FLOOR).log()


class UniversalEstimator(nn.Module):
    """Estimates each predicted class's IoU and how many classes were missed, then averages."""

    widths = (16, 16, 32, 48)
    slots = 16

    def __init__(self) -> None:
        super().__init__()
        self.encoder = _Encoder(self.widths)
        # Each level averaged where the class is, and the deepest one over the whole image.
        inputs = _FEATURES + sum(self.widths) + 2 * self.widths[-1]
        self.describe = nn.Sequential(nn.Linear(inputs, 96), nn.ReLU())
        self.iou = nn.Sequential(nn.Linear(2 * 96, 64), nn.ReLU(), nn.Linear(64, 1))
        self.missed = nn.Linear(96, 1)

    def forward(self, probabilities: Tensor) -> Tensor:
        return self.with_classes(probabilities)[0]

    def with_classes(self, probabilities: Tensor) -> tuple[Tensor, Tensor, Slots]:
        """The mIoU (B,), the IoU of each slot (B, K), and the slots."""
        slots = slots_of(probabilities, self.slots)
        levels, where = self.encoder(slots), slots.features[:, 1:2] + _FLOOR**2
        parts = [_summary(levels[-1])]
        for level in (slots.features, *levels):
            if level.shape[2:] != where.shape[2:]:
                where = F.avg_pool2d(where, 2, ceil_mode=True)
            parts.append((level * where).sum((2, 3)) / where.sum((2, 3)))
        own = self.describe(torch.cat(parts, dim=1)).unflatten(0, slots.classes.shape)

        weights = slots.presence * slots.used
        scene = (own * weights[..., None]).sum(1) / (weights.sum(1, keepdim=True) + 0.1)
        ious = self.iou(torch.cat([own, scene[:, None].expand_as(own)], dim=2))[..., 0]
        ious, missed = ious.to(weights.dtype).sigmoid(), self.missed(scene)[:, 0]
        classes = weights.sum(1) + F.softplus(missed.to(weights.dtype) - 2)
        return (ious * weights).sum(1) / classes, ious, slots
