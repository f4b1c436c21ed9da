"""Several segmenters on the same images."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from sitta_sdk.evaluation.metrics import Interval
from sitta_sdk.evaluation.runner import run
from sitta_sdk.evaluation.summary import Evaluation, Saveable
from sitta_sdk.evaluation.tables import table


@dataclass(frozen=True)
class Comparison(Saveable):
    """`comparison[name]` is a segmenter's `Evaluation`. Print it for a table.

    `differences[a][b]` holds by how much a leads b in "miou_image" and "miou", with intervals.
    """

    evaluations: dict[str, Evaluation]
    differences: dict[str, dict[str, dict[str, Interval]]]

    def __getitem__(self, name: str) -> Evaluation:
        return self.evaluations[name]

    def __str__(self) -> str:
        header = ["", "mIoU per image", "gain", "mIoU of dataset", "gain"]
        header += ["% harmed", "% fallen back", "passes", "seconds"]
        rows = [
            [
                name,
                *(each.adapted.miou_image, each.gain["miou_image"]),
                *(each.adapted.miou, each.gain["miou"]),
                *(each.harmed, each.fallen_back, each.passes, each.seconds),
            ]
            for name, each in self.evaluations.items()
        ]
        leads = [
            [f"{first} over {second}", *self.differences[first][second].values()]
            for first, second in itertools.combinations(self.evaluations, 2)
        ]
        pairs = table(["lead [95% interval]", "mIoU per image", "mIoU of dataset"], leads)
        return table(header, rows) + (f"\n\n{pairs}" if leads else "")


def compare(segmenters: Mapping[str, nn.Module], dataset: Any, **options: Any) -> Comparison:
    """Evaluate named wrappers or bare models on the same images, with `evaluate`'s options."""
    if not isinstance(segmenters, Mapping) or not segmenters:
        raise ValueError('Give the segmenters by name, as in compare({"mine": mine}, dataset).')
    results = run(segmenters, dataset, **options)
    tallies = {name: summary.overall["adapted"] for name, (_, summary) in results.items()}
    return Comparison(
        {name: evaluation for name, (evaluation, _) in results.items()},
        {
            name: {other: tally.gain_over(tallies[other]) for other in tallies if other != name}
            for name, tally in tallies.items()
        },
    )
