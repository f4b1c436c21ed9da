"""Measuring, without labels, how far a prediction has moved."""

from __future__ import annotations

import torch
from torch import Tensor

from sitta_sdk.adapters.sizes import sampled
from sitta_sdk.tasks import Task

# Gradient steps that move the prediction further than this have wrecked it, not mended it.
MOST_DRIFT = 0.4
_MOST_GROWTH = 20
_SKETCH_PIXELS = 8192


def is_spoilt(tensor: Tensor) -> Tensor:
    """Whether a value is NaN or infinite. A sum tells in every runtime; a maximum does not."""
    return ~tensor.sum(dtype=torch.promote_types(tensor.dtype, torch.float32)).isfinite()


def sketch(logits: Tensor) -> Tensor:
    """A regular sample of the pixels (1, C, n): enough to judge by, at a fixed cost."""
    return sampled(logits, _SKETCH_PIXELS)


def change(task: Task, before: Tensor, after: Tensor) -> Tensor:
    """One minus the soft IoU of two sketches: 0 if they are equal, 1 if they share nothing.

    Each predicted class counts by the root of its area, so that background cannot hide the loss
    of an object, and a few stray pixels cannot pass for one.
    """
    first, second = task.probabilities(before), task.probabilities(after)
    # A class is measured against 1% of the image at least, or its last pixels would count fully.
    union = torch.maximum(first, second).sum(2).clamp_min(0.01 * before.shape[2])
    weights = torch.maximum(task.one_hot(before), task.one_hot(after)).sum(2).sqrt() + 1e-3
    return ((first - second).abs().sum(2) / union * weights).sum() / weights.sum()


def has_exploded(before: Tensor, after: Tensor) -> Tensor:
    """Whether logits have grown out of all proportion, even if the mask is as it was."""
    return after.abs().amax() > _MOST_GROWTH * (before.abs().amax() + 1)
