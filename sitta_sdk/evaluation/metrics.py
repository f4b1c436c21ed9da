"""Segmentation metrics, from pixel counts that add up over images in constant memory."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

VOID = -1
REPLICATES = 1000


@dataclass(frozen=True)
class Counts:
    """One image's pixel counts by class, void pixels left out.

    `present` marks the classes that count towards the image's mIoU.
    """

    intersection: np.ndarray
    union: np.ndarray
    present: np.ndarray
    correct: int
    judged: int

    @classmethod
    def of(
        cls,
        mask: Tensor,
        label: Tensor,
        class_count: int,
        *,
        classes: Collection[int] | None = None,
        count_void_predictions: bool = False,
    ) -> Counts:
        """Compare class indices (*spatial), or a multilabel mask (C, *spatial) of bool.

        `label` has the mask's shape and holds `VOID` where nothing is judged. `classes` limits
        the means to those classes. With `count_void_predictions`, a class that is predicted on
        void pixels alone scores 0 instead of being skipped, as in the paper's own evaluation.
        """
        if mask.dtype == torch.bool:
            mask, label = mask.flatten(1), label.flatten(1)
            valid, truth = label != VOID, label == 1
            intersection, union = (mask & truth).sum(1), ((mask & valid) | truth).sum(1)
            correct, judged, predicted = ((mask == truth) & valid).sum(), valid.sum(), mask.any(1)
        else:
            cells = ((label - VOID) * class_count + mask).flatten()
            table = cells.bincount(minlength=(class_count + 1) * class_count).view(-1, class_count)
            confusion, predicted = table[1:], table.any(0)
            intersection = confusion.diagonal()
            union = confusion.sum(0) + confusion.sum(1) - intersection
            correct, judged = intersection.sum(), confusion.sum()
        present = (union > 0) | (predicted if count_void_predictions else False)
        kept = np.isin(np.arange(class_count), list(classes)) if classes else True
        arrays = (column.cpu().numpy() * kept for column in (intersection, union, present))
        return cls(*arrays, int(correct), int(judged))  # type: ignore[call-arg]

    @property
    def iou(self) -> np.ndarray:
        return self.intersection / np.maximum(self.union, 1)

    @property
    def miou(self) -> float:
        """The paper's equation 6 for this image, in percent; NaN if no class is present."""
        return float(100 * _ratio(self.iou.sum(), self.present.sum()))

    def to_json(self) -> dict[str, object]:
        return {name: np.asarray(value, dtype=int).tolist() for name, value in vars(self).items()}

    @classmethod
    def from_json(cls, stored: dict[str, list[int]]) -> Counts:
        arrays = {name: np.asarray(value) for name, value in stored.items()}
        return cls(**arrays)  # type: ignore[arg-type]


@dataclass(frozen=True)
class Metrics:
    """All in percent. Classes in neither prediction nor label are skipped; their IoU is NaN.

    Attributes:
        miou_image: the mean over images of each image's mIoU (the paper's equation 6).
        miou_class: the mean over classes of each class's mean IoU over images (equation 5).
        miou: the usual mIoU, over all pixels of the dataset (equation 4).
        dice: the mean Dice over classes, over all pixels.
        foreground_dice: as `dice` without class 0; the same as `dice` for multilabel.
        accuracy: the share of right decisions.
        iou_by_class: each class's IoU over all pixels.
        image_iou_by_class: each class's mean IoU over images.
    """

    miou_image: float
    miou_class: float
    miou: float
    dice: float
    foreground_dice: float
    accuracy: float
    iou_by_class: list[float]
    image_iou_by_class: list[float]


@dataclass(frozen=True)
class Interval:
    """A difference in points, with its 95% paired bootstrap interval."""

    value: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.value:+.2f} [{self.low:+.2f}, {self.high:+.2f}]"


class Tally:
    """Running sums over images. Row 0 is the dataset; further rows are bootstrap replicates.

    A replicate weighs each image at random (the Bayesian bootstrap), by a seed that is the
    image's `group`. So no image is kept, shards add up, copies of one photo move together, and
    any two tallies of a dataset are paired.
    """

    def __init__(self, replicates: int = 0) -> None:
        self._replicates = replicates
        self._sums: dict[str, np.ndarray] = {}

    def add(self, counts: Counts, group: int = 0) -> None:
        weights = np.ones(1 + self._replicates)
        if self._replicates:
            weights[1:] = np.random.default_rng(group).exponential(size=self._replicates)
        values = vars(counts) | {
            "iou": counts.iou,
            "miou": np.nan_to_num(counts.miou),
            "images": counts.present.any(),
        }
        self._add({name: np.multiply.outer(weights, value) for name, value in values.items()})

    def merge(self, other: Tally) -> None:
        self._add(other._sums)

    def _add(self, sums: dict[str, np.ndarray]) -> None:
        self._sums |= {name: self._sums.get(name, 0) + value for name, value in sums.items()}

    def metrics(self, multilabel: bool = False) -> Metrics:
        sums = {name: value[0] for name, value in self._sums.items()}
        dice = 200 * _ratio(sums["intersection"], sums["intersection"] + sums["union"])
        image_ious = 100 * _ratio(sums["iou"], sums["present"])
        return Metrics(
            miou_image=float(self._replicated("miou_image")[0]),
            miou_class=float(_mean(image_ious)),
            miou=float(self._replicated("miou")[0]),
            dice=float(_mean(dice)),
            foreground_dice=float(_mean(dice if multilabel else dice[1:])),
            accuracy=float(100 * _ratio(sums["correct"], sums["judged"])),
            iou_by_class=(100 * _ratio(sums["intersection"], sums["union"])).tolist(),
            image_iou_by_class=image_ious.tolist(),
        )

    def gain_over(self, other: Tally) -> dict[str, Interval]:
        """The differences in "miou_image" and "miou"."""
        gains = {}
        for metric in ("miou_image", "miou"):
            value, *replicates = self._replicated(metric) - other._replicated(metric)
            low, high = np.percentile(replicates, [2.5, 97.5])
            gains[metric] = Interval(float(value), float(low), float(high))
        return gains

    def _replicated(self, metric: str) -> np.ndarray:
        if metric == "miou_image":
            return _ratio(self._sums["miou"], self._sums["images"])
        return 100 * _mean(_ratio(self._sums["intersection"], self._sums["union"]))


def error_reduction(source: float, adapted: float) -> float:
    """The share of the source's distance from 100 that adaptation removes, in percent."""
    return float(100 * _ratio(np.float64(adapted - source), np.float64(100 - source)))


def _ratio(numerator: np.ndarray | np.number, denominator: np.ndarray | np.number) -> np.ndarray:
    return np.asarray(numerator / np.where(denominator > 0, denominator, np.nan))


def _mean(values: np.ndarray) -> np.ndarray:
    """The mean of the last axis without its NaNs; NaN, with no warning, if nothing is left."""
    return _ratio(np.nansum(values, axis=-1), np.isfinite(values).sum(axis=-1))
