"""Judging a prediction's classes by the prediction alone."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional as F

from sitta_sdk.engine.guard import sketch
from sitta_sdk.tasks import Task

ONLY_CONTENT = "took a BatchNorm shift of {:.2f} for the content of an image with few classes"

# Photos of objects show up to about 2.8 classes' worth of area, and street scenes 4 or more.
_FEW_CLASSES, _MANY_CLASSES = 2.8, 4.0
_USUAL_CLASS_COUNT = 21


def crowding_of(task: Task, logits: Tensor) -> Tensor:
    """From 0 for a photo of an object to 1 for a scene that shows much of what the model knows."""
    areas = task.one_hot(sketch(logits)).sum(2)
    shares = areas / areas.sum().clamp_min(1)
    classes = (-shares * shares.clamp_min(1e-9).log()).sum().exp()
    # Five classes are half of a street model's world, but a corner of that of a model of 150.
    classes = classes / max(1.0, logits.shape[1] / _USUAL_CLASS_COUNT) ** 0.5
    return ((classes - _FEW_CLASSES) / (_MANY_CLASSES - _FEW_CLASSES)).clamp(0, 1)


def sparseness_of(task: Task, logits: Tensor, crowding: Tensor) -> Tensor:
    """Near 1 for an image that shows little of what the model knows, which shifts it by itself."""
    return (1 - task.one_hot(sketch(logits)).amax(2).mean()) * (1 - crowding)


@dataclass(frozen=True)
class Doubt:
    """Sets back two kinds of class, where classes compete.

    Attributes:
        unsure: a class that is really there is somewhere nearly as sure as the surest one. In a
            crowded scene it need not be.
        swollen: under a shift, the commonest class swallows others, of which a crowded scene has
            more.
    """

    unsure: float = 2.5
    swollen: float = 1.0

    def __call__(
        self,
        task: Task,
        logits: Tensor,
        shift: Tensor,
        crowding: Tensor,
        probabilities: Tensor | None = None,
    ) -> Tensor:
        """`probabilities` are those of `logits`, if they are at hand."""
        probabilities = task.probabilities(logits) if probabilities is None else probabilities
        axes = tuple(range(2, logits.ndim))
        peaks = _row_peaks(probabilities).amax(axes, keepdim=True)
        sureness = (peaks / (0.8 * peaks.amax())).clamp(0.01, 1)
        swelling = shift / (shift + 0.25) * probabilities.mean(axes, keepdim=True)
        handicaps = (
            self.swollen * (1 + crowding) * swelling - self.unsure * (1 - crowding) * sureness.log()
        )
        return task.handicapped(logits, handicaps)


def _row_peaks(maps: Tensor) -> Tensor:
    """On a CPU, pooling finds maxima over channels-last pixels many times faster than `amax`."""
    is_slow = maps.is_cpu and maps.ndim == 4 and not maps.is_contiguous()
    return F.max_pool2d(maps, (1, maps.shape[3])) if is_slow else maps
