"""Scaled and flipped views of an image, and the weighted mean of what the model sees in them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from sitta_sdk.adapters import sizes
from sitta_sdk.engine.guard import sketch
from sitta_sdk.engine.scene import Scene
from sitta_sdk.methods import batch_norm

_SMALLEST_SIDED_CLASS = 0.002


@dataclass(frozen=True)
class View:
    """A small view cannot see thin structures, so it has no say on detail under `grain` pixels."""

    scale: float = 1.0
    flip: bool = False
    grain: int = 1

    def is_possible(self, scene: Scene) -> bool:
        """False if `max_passes` is spent, or the image is too small to be scaled so."""
        can_scale = self.scale == 1 or self._size(scene) != scene.size
        return can_scale and scene.passes_left >= 1

    def logits(self, scene: Scene) -> Tensor:
        """Flipped back, and at the resolution of `scene.raw_source`."""
        if self == View():
            return scene.run(scene.image)[0]
        size = self._size(scene)
        logits, _ = scene.run(scene.image, lambda image: self._flipped(sizes.rescale(image, size)))
        return sizes.resize(self._flipped(logits), scene.raw_source.shape[2:])

    def _size(self, scene: Scene) -> tuple[int, ...]:
        # A volume is scaled less, so that its view costs what an image's would.
        return sizes.scaled(scene.size, self.scale ** (2 / len(scene.size)))

    def _flipped(self, tensor: Tensor) -> Tensor:
        return tensor.flip(-1) if self.flip else tensor


class Vote(NamedTuple):
    view: View
    weight: Tensor | float
    logits: Tensor
    statistics: batch_norm.Statistics

    def again(self, scene: Scene) -> Vote:
        """The same vote on the pixels that `scene` shows now."""
        batch_norm.restore(self.statistics)
        return self._replace(logits=self.view.logits(scene))


def unless_sided(scene: Scene, others: list[Vote], flipped: list[Vote]) -> list[Vote]:
    """The flipped vote, if there is one, without weight if the model tells left from right.

    A mirror then renames a class, so that it vanishes from where all the other views see it.
    """
    if not flipped:
        return []
    *masks, mirrored = (scene.task.one_hot(sketch(vote.logits)) for vote in others + flipped)
    agreed = torch.stack(masks).amin(0)
    area, kept = agreed.mean(2), (agreed * mirrored).mean(2)
    is_sided = ((area > _SMALLEST_SIDED_CLASS) & (kept < 0.1 * area)).any()
    scene.note("dropped the flipped view, which renames a class", when=is_sided)
    return [vote._replace(weight=vote.weight * (~is_sided).to(area.dtype)) for vote in flipped]


def mean_of(scene: Scene, votes: list[Vote]) -> tuple[Tensor, Tensor]:
    """The mean probabilities, and their logits on the scale of the first vote, which gives detail.

    Probabilities, since a view that is sure and wrong would outweigh the rest in logits.
    """
    task, plain = scene.task, votes[0].logits
    weights = torch.stack([plain.new_ones(()) * vote.weight for vote in votes])
    shares = weights / weights.sum()
    # With many classes, a fresh tensor costs more than the arithmetic that fills it.
    mean, scratch = task.probabilities(plain).mul_(shares[0]), torch.empty_like(plain)
    for (view, _, logits, _), share in zip(votes[1:], shares[1:], strict=True):
        if view.grain > 1:
            cells = sizes.cells(scene.size, view.grain)
            logits = sizes.blurred(torch.sub(logits, plain, out=scratch), cells).add_(plain)
        mean.addcmul_(task.probabilities(logits, None if logits is scratch else scratch), share)
    return mean, task.logits(mean, like=plain)
