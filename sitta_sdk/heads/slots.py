"""What the universal networks read of a prediction: the same few things of each class."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

STRIDE = 4
FEATURES, STATISTICS = 8, 16
FLOOR = 1e-4


class Slots(NamedTuple):
    """The K most prominent classes of each image, which bounds the cost at any class count.

    Attributes:
        classes: (B, K) their indices.
        used: (B, K) 0 for a class that ties with one left out, so that order cannot break ties.
        features: (B·K, 8, H/4, W/4).
        lead: (B, K) the highest ratio of its probability to the winner's.
        soft, hard: (B, K, H, W) its probability, and near 1 where it wins.
    """

    classes: Tensor
    used: Tensor
    features: Tensor
    lead: Tensor
    soft: Tensor
    hard: Tensor

    @property
    def presence(self) -> Tensor:
        """(B, K) near 1 for a class that wins some pixel."""
        return self.lead**32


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
    hard = (fine / top).square().square().square().square()
    won, peak = _pooled(hard), F.max_pool2d(fine, STRIDE, ceil_mode=True)
    area = (won.mean((2, 3), keepdim=True) + FLOOR).log() / 4 + 1
    highest = peak.amax((2, 3), keepdim=True)
    logs = (own + FLOOR).log() / 4 + 1, (1.01 - certainty).log() / 2 + 1
    maps = torch.broadcast_tensors(own, won, peak, certainty, *logs, area, highest)
    features = torch.stack(maps, dim=-1).flatten(0, 1).permute(0, 3, 1, 2)
    return Slots(index, used.to(fine.dtype), features, lead.gather(1, index), fine, hard)


def statistics_of(slots: Slots) -> Tensor:
    """(B, K, 16) from about 0 to 1. The first is the IoU to expect if the model is calibrated.

    Unlike learnt features of the maps, they mean the same for any model and any kind of scene.
    """
    own, won, peak, certainty = (
        slots.features[:, channel].unflatten(0, slots.classes.shape) for channel in range(4)
    )

    def mean(maps: Tensor) -> Tensor:
        return maps.mean((2, 3)) + FLOOR**2

    def share(part: Tensor, whole: Tensor) -> Tensor:
        return part / (whole + FLOOR / 10)

    mass, area = mean(own), mean(won)
    right, squared = mean(slots.soft * slots.hard), mean(slots.soft.square())
    expected = [share(right, whole) for whole in (mass + area - right, area, mass)]
    sureness = [share(mean(own * certainty), mass), share(squared, mass), mean(certainty)]
    # Specks and frayed edges lose most in pooling.
    coarse = _pooled(won)
    coherence = [share(mean(each.square()), mean(each)) for each in (won, coarse, _pooled(coarse))]
    peaks = [each.amax((2, 3)) for each in (peak, own, _pooled(own))]
    sizes = [(each + FLOOR / 10).log() / 6 + 1 for each in (area, mass)]
    columns = [*expected, *sureness, *coherence, *peaks, *sizes, slots.lead, slots.presence]
    return torch.stack(columns, dim=2)


def _pooled(maps: Tensor) -> Tensor:
    return F.avg_pool2d(maps, STRIDE, ceil_mode=True)
