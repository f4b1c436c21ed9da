"""The losses that methods minimise, on logits (B, C, *spatial) of any task."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor

from sitta_sdk.tasks import Task


def iou_loss(task: Task, logits: Tensor, target: Tensor, keep: Tensor | None = None) -> Tensor:
    """One minus the soft IoU with `target`, averaged over all classes, absent ones included."""
    probabilities = task.probabilities(logits)
    if keep is not None:
        probabilities, target = probabilities * keep, target * keep
    pixels = tuple(range(2, logits.ndim))
    intersection = (probabilities * target).sum(pixels)
    union = probabilities.sum(pixels) + target.sum(pixels) - intersection
    return 1 - (intersection / (union + 1)).mean()


def cross_entropy_loss(
    task: Task, logits: Tensor, target: Tensor, keep: Tensor | None = None
) -> Tensor:
    """The mean cross-entropy with `target` over the kept decisions."""
    losses = task.cross_entropy(logits, target)
    return losses.mean() if keep is None else (losses * keep).sum() / keep.sum().clamp_min(1)


def entropy(task: Task, logits: Tensor) -> Tensor:
    """The mean over pixels of −Σ p log p."""
    return task.cross_entropy(logits, task.probabilities(logits)).mean()


def kl_divergence(task: Task, reference: Tensor, logits: Tensor) -> Tensor:
    """The mean over pixels of Σ q log(q / p), with q from `reference` and p from `logits`."""
    target = task.probabilities(reference)
    return (task.cross_entropy(logits, target) - task.cross_entropy(reference, target)).mean()


MASK_LOSSES: dict[str, Callable[[Task, Tensor, Tensor, Tensor | None], Tensor]] = {
    "iou": iou_loss,
    "ce": cross_entropy_loss,
}
