"""What `adapt` and `predict` return."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

from torch import Tensor

from sitta_sdk.adapters.sizes import resize
from sitta_sdk.engine.settings import Report
from sitta_sdk.tasks import Task

_Prediction = TypeVar("_Prediction", bound="Prediction")


@dataclass(frozen=True, eq=False, repr=False)
class Prediction:
    """Logits at the model's own resolution, and what follows from them, computed on first use."""

    raw_logits: Tensor
    size: tuple[int, ...]
    task: Task

    @cached_property
    def logits(self) -> Tensor:
        """(B, C, *spatial) at the input's size."""
        return resize(self.raw_logits, self.size).contiguous()

    @cached_property
    def probabilities(self) -> Tensor:
        """(B, C, *spatial): softmax, or sigmoid for multilabel."""
        return self.task.probabilities(self.logits)

    @cached_property
    def mask(self) -> Tensor:
        """(B, *spatial) class indices, or (B, C, *spatial) bool for multilabel."""
        return self.task.mask(resize(self.raw_logits, self.size)).contiguous()

    def at_size(self: _Prediction, size: Sequence[int]) -> _Prediction:
        """The same prediction mapped to another size, such as that of a label."""
        return replace(self, size=tuple(size))

    def __repr__(self) -> str:
        shape = (*self.raw_logits.shape[:2], *self.size)
        return f"{type(self).__name__}({self.task.name}, logits {shape})"


@dataclass(frozen=True, eq=False, repr=False)
class Step(Prediction):
    """The prediction for image `index` of the batch after `step` updates, counted from 1."""

    index: int
    step: int


@dataclass(frozen=True, eq=False, repr=False)
class Result(Prediction):
    """The adapted prediction, the source's, and a report for each image."""

    raw_source_logits: Tensor | None
    reports: list[Report]

    @cached_property
    def source(self) -> Prediction:
        """The unadapted model's `logits`, `probabilities` and `mask`."""
        if self.raw_source_logits is None:
            raise ValueError("The source prediction was not kept. Leave `keep_source=False` out.")
        return Prediction(self.raw_source_logits, self.size, self.task)

    @property
    def source_mask(self) -> Tensor:
        """What the unadapted model said, in the form of `mask`."""
        return self.source.mask
