"""Adding up one segmenter's records into an `Evaluation`."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sitta_sdk.evaluation.datasets.base import About
from sitta_sdk.evaluation.metrics import (
    REPLICATES,
    Counts,
    Interval,
    Metrics,
    Tally,
    error_reduction,
)
from sitta_sdk.evaluation.tables import plain, table
from sitta_sdk.files import PathLike, write_json

FORMAT_VERSION = 1
_HARM = 2.0
_ROWS = {
    "miou_image": "mIoU per image",
    "miou": "mIoU of dataset",
    "miou_class": "mIoU per class",
    "dice": "Dice",
    "foreground_dice": "foreground Dice",
    "accuracy": "accuracy",
}


class Saveable:
    def to_dict(self) -> dict[str, Any]:
        """Strict JSON, with None for NaN."""
        return {"format_version": FORMAT_VERSION} | plain(self)

    def save(self, path: PathLike) -> None:
        write_json(path, self.to_dict())


@dataclass(frozen=True)
class Evaluation(Saveable):
    """A segmenter's results on a dataset. Print it for a table.

    Attributes:
        source, adapted: the metrics before and after adaptation.
        gain: the change in "miou_image" and "miou", each with its interval.
        error_reduction: the share of the per-image mIoU's distance from 100 that was removed.
        harmed: the share of images that lost over 2 points of their mIoU, in percent.
        fallen_back: the share of images that got the source prediction after a fault.
        passes, seconds: the mean cost of an image.
        by_corruption: "source" and "adapted" metrics for each corruption and severity.
    """

    source: Metrics
    adapted: Metrics
    gain: dict[str, Interval]
    error_reduction: float
    harmed: float
    fallen_back: float
    passes: float
    seconds: float
    images: int
    class_names: list[str]
    by_corruption: dict[str, dict[str, Metrics]]

    def __str__(self) -> str:
        def row(name: str, before: float, after: float, gain: object = None) -> list[object]:
            change = None if np.isnan(after - before) else f"{after - before:+.2f}"
            return [name, before, after, gain or change]

        source, adapted = self.source, self.adapted
        overall = [
            row(title, getattr(source, key), getattr(adapted, key), self.gain.get(key))
            for key, title in _ROWS.items()
        ]
        by_class = list(map(row, self.class_names, source.iou_by_class, adapted.iou_by_class))
        by_corruption = [
            row(name, each["source"].miou_image, each["adapted"].miou_image)
            for name, each in self.by_corruption.items()
        ]
        parts = [
            table([title, "source", "adapted", gain], rows)
            for title, gain, rows in (
                (f"{self.images} images", "gain [95% interval]", overall),
                ("IoU of class", "gain", by_class),
                ("mIoU per image under", "gain", by_corruption),
            )
            if rows
        ]
        parts.append(
            f"Error reduced by {self.error_reduction:.1f}%. {self.harmed:.1f}% of images lost over "
            f"2 points, and {self.fallen_back:.1f}% fell back. An image took {self.passes:.1f} "
            f"passes and {self.seconds:.2f} s."
        )
        return "\n\n".join(parts)


class Summary:
    """Running totals, which take the same memory for any number of images."""

    def __init__(self) -> None:
        self.overall = {"source": Tally(REPLICATES), "adapted": Tally(REPLICATES)}
        self._by_corruption: dict[tuple[str, str], Tally] = defaultdict(Tally)
        self._totals: Counter[str] = Counter()

    def add(self, record: dict[str, Any], about: About) -> None:
        counts = {side: Counts.from_json(record[side]) for side in self.overall}
        for side, tally in self.overall.items():
            tally.add(counts[side], about.group)
            if about.corruption:
                condition = f"{about.corruption} {about.severity or ''}".strip()
                self._by_corruption[condition, side].add(counts[side])
        # An image with nothing to find, on which nothing was found, has no mIoU but is right.
        before, after = np.nan_to_num([each.miou for each in counts.values()], nan=100)
        self._totals.update(
            images=1,
            harmed=int(after < before - _HARM),
            fallen_back=int(record["status"] == "fallback"),
            multilabel=int(record["task"] == "multilabel"),
            passes=record["passes"],
            seconds=record["seconds"],
        )

    def merge(self, other: Summary) -> None:
        for side, tally in other.overall.items():
            self.overall[side].merge(tally)
        for key, tally in other._by_corruption.items():
            self._by_corruption[key].merge(tally)
        self._totals.update(other._totals)

    def evaluation(self, class_names: Sequence[str] | None) -> Evaluation:
        totals, images = self._totals, self._totals["images"]
        if not images:
            raise ValueError("The dataset is empty. Check its path, split and filters.")
        multilabel = bool(totals["multilabel"])
        source, adapted = (tally.metrics(multilabel) for tally in self.overall.values())
        by_corruption: dict[str, dict[str, Metrics]] = defaultdict(dict)
        for (condition, side), tally in sorted(self._by_corruption.items()):
            by_corruption[condition][side] = tally.metrics(multilabel)
        if class_names is None or len(class_names) != len(source.iou_by_class):
            class_names = [str(index) for index in range(len(source.iou_by_class))]
        return Evaluation(
            source=source,
            adapted=adapted,
            gain=self.overall["adapted"].gain_over(self.overall["source"]),
            error_reduction=error_reduction(source.miou_image, adapted.miou_image),
            harmed=100 * totals["harmed"] / images,
            fallen_back=100 * totals["fallen_back"] / images,
            passes=totals["passes"] / images,
            seconds=totals["seconds"] / images,
            images=images,
            class_names=list(class_names),
            by_corruption=dict(by_corruption),
        )
