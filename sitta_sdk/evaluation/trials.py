"""The candidates of a search, and how each has scored at each of its steps."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from sitta_sdk.engine.method import Method
from sitta_sdk.engine.parameters import select_parameters
from sitta_sdk.evaluation.metrics import Counts, Metrics, Tally
from sitta_sdk.evaluation.samples import Sample, Scorer, run_image
from sitta_sdk.evaluation.summary import Saveable
from sitta_sdk.evaluation.tables import table
from sitta_sdk.fingerprint import described_settings
from sitta_sdk.losses import MASK_LOSSES
from sitta_sdk.methods import METHODS
from sitta_sdk.results import Step
from sitta_sdk.segmenter import TTASegmenter


def search_space(
    segmenter: TTASegmenter, methods: Sequence[str | Method] | None = None, steps: int = 10
) -> list[dict[str, Any]]:
    """The paper's grid as options for the wrapper: loss, parameters and rate for each method.

    A method without a search space is one candidate at its defaults. By default every method
    that can work on the model takes part.
    """
    has_norm = select_parameters(segmenter.wrapped, None)[0] == "norm"
    candidates: list[dict[str, Any]] = []
    for method in [methods] if isinstance(methods, str) else methods or METHODS:
        try:
            kind, _ = segmenter.with_options(method=method).options.resolve()
        except ValueError:
            if methods:
                raise
            continue
        if not kind.search_space:
            candidates.append({"method": method})
        losses = [{"loss": loss} for loss in MASK_LOSSES] if "loss" in kind.defaults else [{}]
        for loss, (params, rates) in itertools.product(losses, kind.search_space.items()):
            if has_norm or params != "norm":
                shared = {"method": method, **loss, "params": params, "steps": steps}
                candidates += [shared | {"lr": rate} for rate in rates]
    return candidates


@dataclass(frozen=True)
class Trial:
    """One candidate at its best number of steps.

    Attributes:
        options: for the wrapper.
        source, adapted: the metrics on the images that it saw.
        score: the tuned one of `adapted`.
        images: how many it was judged on; successive halving drops weak candidates early.
        passes: what that cost.
        score_by_step: the metric after each step.
        image_scores: the mIoU of each image (rows) at the source and after each step (columns).
    """

    options: dict[str, Any]
    source: Metrics
    adapted: Metrics
    score: float
    images: int
    passes: int
    score_by_step: list[float]
    image_scores: list[list[float]]


@dataclass(frozen=True)
class Trials(Saveable):
    """All trials of a search, the winner first. `order` lists the images that rows stand for."""

    metric: str
    trials: list[Trial]
    order: list[int]

    @property
    def passes(self) -> int:
        return sum(trial.passes for trial in self.trials)

    def __str__(self) -> str:
        rows = [
            [
                *(trial.options.get(name) for name in ("method", "loss", "params")),
                f"{trial.options['lr']:g}" if trial.options.get("lr") is not None else None,
                *(trial.options.get("steps"), trial.images, trial.score),
                f"{trial.adapted.miou_image - trial.source.miou_image:+.2f}",
                f"{trial.adapted.miou - trial.source.miou:+.2f}",
            ]
            for trial in self.trials
        ]
        header = ["method", "loss", "params", "lr", "steps", "images", self.metric]
        return table([*header, "gain per image", "gain of dataset"], rows)


class Candidate:
    """A wrapper being scored. If its options name `steps`, every step of one run is scored."""

    def __init__(self, segmenter: TTASegmenter, options: dict[str, Any], metric: str) -> None:
        self.options, self.metric = options, metric
        self.segmenter = segmenter.with_options(**options)
        described = described_settings(self.segmenter)
        self.name = " ".join(f"{name}={described.get(name)}" for name in options)
        self._steps = options.get("steps") or 1
        self._tallies = [Tally() for _ in range(1 + self._steps)]
        self._image_scores: list[list[float]] = []
        self._passes, self._multilabel = 0, False

    def record(self, sample: Sample, scorer: Scorer) -> dict[str, Any]:
        counts: list[Counts] = []
        labels: list[Tensor] = []

        def count(step: Step) -> None:
            if not labels:
                labels.append(scorer.label(sample, step))
            counts.append(scorer.counts(step, labels[0]))

        result = run_image(self.segmenter, sample.image, count if self._steps > 1 else None)
        label = labels[0] if labels else scorer.label(sample, result)
        # Once a run has ended early, any longer one ends in the same way.
        counts = counts[: self._steps - 1] if result.reports[0].status != "unchanged" else []
        counts += [scorer.counts(result, label)] * (self._steps - len(counts))
        return {
            "counts": [each.to_json() for each in (scorer.counts(result.source, label), *counts)],
            "task": result.task.name,
            "passes": result.reports[0].passes,
        }

    def add(self, record: dict[str, Any]) -> None:
        counts = [Counts.from_json(each) for each in record["counts"]]
        for tally, each in zip(self._tallies, counts, strict=True):
            tally.add(each)
        self._image_scores.append([each.miou for each in counts])
        self._passes += record["passes"]
        self._multilabel = record["task"] == "multilabel"

    def best_steps(self) -> tuple[int, list[float]]:
        scores = [getattr(tally.metrics(self._multilabel), self.metric) for tally in self._tallies]
        return 1 + int(np.argmax(np.nan_to_num(scores[1:], nan=-1))), scores

    def best_options(self) -> dict[str, Any]:
        return self.options | ({"steps": self.best_steps()[0]} if self._steps > 1 else {})

    def trial(self) -> Trial:
        steps, scores = self.best_steps()
        method, described = self.segmenter.options.method, described_settings(self.segmenter)
        options = self.best_options() | (
            {"head": described["head"]} if "head" in self.options else {}
        )
        return Trial(
            options=options | {"method": getattr(method, "name", method)},
            source=self._tallies[0].metrics(self._multilabel),
            adapted=self._tallies[steps].metrics(self._multilabel),
            score=scores[steps],
            images=len(self._image_scores),
            passes=self._passes,
            score_by_step=scores[1:],
            image_scores=self._image_scores,
        )
