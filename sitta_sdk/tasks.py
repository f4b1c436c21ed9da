"""What scores mean: one class a pixel (softmax), or any number of them (sigmoid)."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional as F


def logarithm(probabilities: Tensor) -> Tensor:
    """Finite at zero."""
    return probabilities.clamp_min(1e-30).log_()


def log_odds(probabilities: Tensor) -> Tensor:
    return logarithm(probabilities) - (1 - probabilities).clamp_min(1e-7).log()


def _over_classes(
    function: Callable[..., Tensor], logits: Tensor, out: Tensor | None = None
) -> Tensor:
    """A softmax along axis 1 would first transpose channels-last logits."""
    axis = -1 if logits.stride(1) == 1 else 1
    out = None if out is None else out.movedim(1, axis)
    return function(logits.movedim(1, axis), axis, out=out).movedim(axis, 1)


class Task(ABC):
    """The maths of one kind of segmentation, on logits (B, C, *spatial).

    A *decision* is one choice of the model: a pixel's class, or whether one label applies to a
    pixel. Per-decision values are (B, 1, *spatial) or (B, C, *spatial), so they broadcast alike.
    """

    name: ClassVar[str]

    @abstractmethod
    def probabilities(self, logits: Tensor, out: Tensor | None = None) -> Tensor:
        """Without gradients, they can be written to `out`: a tensor like `logits`."""

    @abstractmethod
    def logits(self, probabilities: Tensor, like: Tensor) -> Tensor:
        """The inverse of `probabilities`; `like` gives the level that a softmax forgets."""

    @abstractmethod
    def decisions(self, logits: Tensor) -> Tensor: ...

    @abstractmethod
    def mask(self, logits: Tensor) -> Tensor:
        """The decisions in the form that users get."""

    @abstractmethod
    def one_hot(self, logits: Tensor) -> Tensor:
        """The decisions as 0 and 1, in the shape and dtype of the logits."""

    @abstractmethod
    def cross_entropy(self, logits: Tensor, target: Tensor) -> Tensor:
        """Per decision, against target probabilities."""

    @abstractmethod
    def handicapped(self, logits: Tensor, handicaps: Tensor) -> Tensor:
        """The logits with classes set back against their rivals, where they have any."""

    @abstractmethod
    def contests(self, maps: Tensor) -> Tensor:
        """A batch in which each item holds just the channels that compete with each other."""

    def confidence(self, logits: Tensor) -> Tensor:
        """The probability of each decision."""
        return (-self.cross_entropy(logits, self.one_hot(logits))).exp()


@dataclass(frozen=True)
class Multiclass(Task):
    name = "multiclass"

    def probabilities(self, logits: Tensor, out: Tensor | None = None) -> Tensor:
        return _over_classes(torch.softmax, logits, out)

    def logits(self, probabilities: Tensor, like: Tensor) -> Tensor:
        return logarithm(probabilities).add_(like.amax(1, keepdim=True))

    def decisions(self, logits: Tensor) -> Tensor:
        # On CPUs, `max` finds the indices along a leading axis several times faster than `argmax`.
        return logits.detach().max(1, keepdim=True).indices

    def mask(self, logits: Tensor) -> Tensor:
        return self.decisions(logits).squeeze(1)

    def one_hot(self, logits: Tensor) -> Tensor:
        return torch.zeros_like(logits).scatter_(1, self.decisions(logits), 1.0)

    def cross_entropy(self, logits: Tensor, target: Tensor) -> Tensor:
        return -(target * _over_classes(torch.log_softmax, logits)).sum(1, keepdim=True)

    def handicapped(self, logits: Tensor, handicaps: Tensor) -> Tensor:
        return logits - handicaps

    def contests(self, maps: Tensor) -> Tensor:
        return maps


@dataclass(frozen=True)
class Multilabel(Task):
    name = "multilabel"
    threshold: float = 0.5

    def probabilities(self, logits: Tensor, out: Tensor | None = None) -> Tensor:
        return torch.sigmoid(logits, out=out)

    def logits(self, probabilities: Tensor, like: Tensor) -> Tensor:
        return log_odds(probabilities)

    def decisions(self, logits: Tensor) -> Tensor:
        return logits.detach().sigmoid() > self.threshold

    def mask(self, logits: Tensor) -> Tensor:
        return self.decisions(logits)

    def one_hot(self, logits: Tensor) -> Tensor:
        return self.decisions(logits).to(logits.dtype)

    def cross_entropy(self, logits: Tensor, target: Tensor) -> Tensor:
        return F.softplus(logits) - target * logits

    def handicapped(self, logits: Tensor, handicaps: Tensor) -> Tensor:
        return logits

    def contests(self, maps: Tensor) -> Tensor:
        return maps.flatten(0, 1)[:, None]


def choose_task(name: str | None, threshold: float | None, channels: int, sigmoid: bool) -> Task:
    """The task that the user named, or else the one that the model's output implies."""
    if name is None:
        name = "multilabel" if channels == 1 or sigmoid else "multiclass"
    if name == "multilabel":
        return Multilabel() if threshold is None else Multilabel(threshold)
    if channels == 1:
        raise ValueError(
            'The model gives one channel, where a softmax is always 1. Use task="multilabel".'
        )
    if threshold is not None:
        raise ValueError(
            f"`threshold` is for multilabel tasks, but the model's {channels} channels are read "
            'as multiclass. Pass task="multilabel", or leave the threshold out.'
        )
    return Multiclass()
