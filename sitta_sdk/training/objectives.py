"""What each kind of head is trained to minimise."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from sitta_sdk.evaluation.metrics import VOID, Counts
from sitta_sdk.heads.base import Head
from sitta_sdk.heads.paper import PaperEstimator
from sitta_sdk.heads.universal import UniversalEstimator, UniversalRefiner
from sitta_sdk.tasks import Task

_CROSS_ENTROPY_SHARE = 0.3
_MISSES_SHARE = 0.5
_SHARPENING = 3.0
# A stray class of 400 pixels counts a quarter. At full weight, real small classes get erased too.
_STRAY_WEIGHT = 0.04


class Example(NamedTuple):
    """Logits (1, C, H, W) and the target mask, with its batch axis and -1 for void."""

    logits: Tensor
    target: Tensor
    task: Task


def batch_loss(head: Head, examples: Sequence[Example]) -> Tensor:
    """The mean loss. Examples of one shape go through the network together."""
    groups = defaultdict(list)
    for logits, target, task in examples:
        if head.classes is None and task.name == "multilabel":
            logits, target = task.contests(logits), task.contests(target)
        inputs = task.probabilities(logits)
        if head.kind == "estimator":
            target = _true_ious(task.mask(logits), target, logits.shape[1]).to(inputs)
        if isinstance(head.network, PaperEstimator):
            inputs = head.network.fitted(inputs)
        groups[inputs.shape[1:], task].append((inputs, target))

    losses = []
    for (_, task), pairs in groups.items():
        inputs, targets = (torch.cat(column) for column in zip(*pairs, strict=True))
        objective = _estimator_loss if head.kind == "estimator" else _refiner_loss
        losses.append(objective(head, inputs, targets, task) * len(pairs))
    return torch.stack(losses).sum() / len(examples)


def _refiner_loss(head: Head, inputs: Tensor, targets: Tensor, task: Task) -> Tensor:
    """The paper's cross-entropy; the universal network is trained mostly on the metric."""
    logits = head.network(inputs)
    valid = targets != VOID
    if task.name == "multiclass":
        valid, targets = valid[:, None], targets.clamp_min(0)[:, None]
        truth = torch.zeros_like(logits).scatter_(1, targets, valid.to(logits.dtype))
    else:
        truth = targets.clamp_min(0).to(logits.dtype)
    loss = (task.cross_entropy(logits, truth) * valid).sum() / valid.sum().clamp_min(1)
    if not isinstance(head.network, UniversalRefiner):
        return loss
    return _CROSS_ENTROPY_SHARE * loss + 1 - _soft_miou(task, logits, truth, valid)


def _soft_miou(task: Task, logits: Tensor, truth: Tensor, valid: Tensor) -> Tensor:
    """Per-image mIoU made smooth. As in the metric, even a small stray class counts."""
    mask = task.probabilities(_SHARPENING * logits) * valid
    intersection, true_area, area = (each.sum((2, 3)) for each in (mask * truth, truth, mask))
    iou = intersection / (area + true_area - intersection + 1)
    counted = torch.where(true_area > 0, 1.0, _STRAY_WEIGHT * area.log1p())
    return (iou.sum(1) / counted.sum(1).clamp_min(1)).mean()


def _true_ious(masks: Tensor, targets: Tensor, classes: int) -> Tensor:
    """(B, 1 + C): each image's mIoU, 1 if there is nothing to find; each class's, -1 if absent."""
    counts = [Counts.of(mask, target, classes) for mask, target in zip(masks, targets, strict=True)]
    rows = [
        [np.nan_to_num(each.miou / 100, nan=1), *np.where(each.present, each.iou, -1)]
        for each in counts
    ]
    return torch.tensor(rows)


def _estimator_loss(head: Head, inputs: Tensor, ious: Tensor, task: Task) -> Tensor:
    """L1 on the mIoU; the universal network is also told about each class."""
    if not isinstance(head.network, UniversalEstimator):
        return F.l1_loss(head.network(inputs), ious[:, 0])
    miou, by_slot, overlooked, slots = head.network.with_classes(inputs)
    truth = ious[:, 1:].gather(1, slots.classes)
    errors = (by_slot - truth.clamp_min(0)).abs() * slots.presence
    misses = F.binary_cross_entropy_with_logits(
        overlooked, (truth >= 0).float(), 1 - slots.presence
    )
    by_class = (errors.sum(1) / (slots.presence.sum(1) + 0.1)).mean() + _MISSES_SHARE * misses
    return F.l1_loss(miou, ious[:, 0]) + by_class
