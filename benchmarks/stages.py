"""The paper's experiment for one model: tune on corrupted source images, then test on shifts."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from sitta_sdk import TTASegmenter, compare, evaluate, tune
from sitta_sdk.evaluation.datasets.base import about
from sitta_sdk.evaluation.metrics import error_reduction
from sitta_sdk.evaluation.tables import plain
from sitta_sdk.evaluation.trials import Trial, Trials, search_space
from sitta_sdk.losses import entropy

PAPER_METHODS = ("ent", "pl", "ref", "augco", "adv", "diou")
TESTED = ("ref", "pl", "ent", "augco", "stats", "auto")


@dataclass
class Experiment:
    """`cache` keeps a record of every run on every image, so the experiment can be resumed.

    Attributes:
        heads: for "ref" and "diou", where the default is not to be used.
        refiners: for table 6, by what they were trained toward.
        rates: how many learning rates of each setup to try; all by default.
        scoring: options for `evaluate`.
        norm: the `params` that stand for "norm".
    """

    base: TTASegmenter
    tuning: Any
    tests: Mapping[str, Any]
    cache: Path
    methods: Sequence[str] | None = None
    steps: int = 10
    rates: int | None = None
    heads: Mapping[str, Any] = field(default_factory=dict)
    refiners: Mapping[str, Any] = field(default_factory=dict)
    scoring: Mapping[str, Any] = field(default_factory=dict)
    norm: Any = "norm"

    def run(self) -> dict[str, Any]:
        candidates = self._candidates()
        grid = self._search(candidates, "grid")
        # The trials come best first, so the first of each kind is its best.
        setups, methods = {}, {}
        for trial in grid.trials:
            setups.setdefault(setup_of(trial.options), trial)
            methods.setdefault(trial.options["method"], trial)
        paper = [each for each in candidates if each["method"] in PAPER_METHODS]
        return {
            "images": len(grid.order),
            "source": _both(grid.trials[0].source),
            "setups": {
                name: _settings(each) | _both(each.adapted) for name, each in setups.items()
            },
            "curves": _curves(grid),
            "conditions": self._by_condition(grid, methods),
            "per_image": self._per_image(grid, methods),
            "halving": {
                "all": self._halving(grid, candidates),
                "paper": self._halving(grid, paper),
            },
            "refiner_targets": self._refiner_targets(methods),
            "tests": {name: self._test(name, methods) for name in self.tests},
        }

    def _candidates(self) -> list[dict[str, Any]]:
        setups = defaultdict(list)
        for options in search_space(self.base, self.methods, self.steps):
            if options.get("params") == "norm":
                options["params"] = self.norm
            if options["method"] in self.heads:
                options["head"] = self.heads[options["method"]]
            setups[setup_of(options)].append(options)
        return [each for rates in setups.values() for each in rates[-(self.rates or 0) :]]

    def _search(self, candidates: list[dict[str, Any]], search: str) -> Trials:
        options = {"candidates": candidates, "search": search, "corruptions": (), **self.scoring}
        return tune(self.base, self.tuning, records=self.cache / "tuning", **options).trials

    def _halving(self, grid: Trials, candidates: list[dict[str, Any]]) -> dict[str, float]:
        """What halving would have cost and found. It runs nothing: the records hold it all."""
        halved, names = self._search(candidates, "halving"), {c["method"] for c in candidates}
        rivals = [trial for trial in grid.trials if trial.options["method"] in names]
        return {
            "times_cheaper": sum(trial.passes for trial in rivals) / halved.passes,
            "points_lost": rivals[0].score - halved.trials[0].score,
        }

    def _by_condition(self, grid: Trials, methods: Mapping[str, Trial]) -> dict[str, Any]:
        """Each method's error reduction, with its overall settings and with each shift's own."""
        rows = defaultdict(list)
        for row, index in enumerate(grid.order):
            described = about(self.tuning, index)
            rows[described.corruption, described.severity].append(row)
        conditions: dict[str, Any] = defaultdict(dict)
        for (corruption, severity), chosen in sorted(rows.items()):
            for name, best in methods.items():
                scores = _mean_scores(best, chosen)
                rivals = (each for each in grid.trials if each.options["method"] == name)
                own = max(_mean_scores(each, chosen)[1:].max() for each in rivals)
                conditions[f"{corruption} {severity}"][name] = [
                    error_reduction(scores[0], score) for score in (scores[_column(best)], own)
                ]
        return conditions

    def _per_image(self, grid: Trials, methods: Mapping[str, Trial]) -> dict[str, Any]:
        source = self.base.with_options(method="none")
        predictions = (source.predict(self.tuning[index][0]) for index in grid.order)
        return {
            "entropy": [float(entropy(each.task, each.logits)) for each in predictions],
            "source": [row[0] for row in grid.trials[0].image_scores],
            "adapted": {
                name: [row[_column(trial)] for row in trial.image_scores]
                for name, trial in methods.items()
            },
        }

    def _tuned(self, trial: Trial, **changes: Any) -> TTASegmenter:
        head = self.heads.get(trial.options["method"])
        return self.base.with_options(**trial.options | {"head": head} | changes)

    def _refiner_targets(self, methods: Mapping[str, Trial]) -> dict[str, Any]:
        scores = {}
        for name, refiner in self.refiners.items() if "ref" in methods else ():
            segmenter, records = self._tuned(methods["ref"], head=refiner), self.cache / name
            scores[name] = _both(
                evaluate(segmenter, self.tuning, records=records, **self.scoring).adapted
            )
        return scores

    def _test(self, name: str, methods: Mapping[str, Trial]) -> dict[str, Any]:
        # Named by their settings, so that the records of an earlier winner are no obstacle.
        chosen = {str(methods[key].options): key for key in TESTED if key in methods}
        tuned = {label: self._tuned(methods[key]) for label, key in chosen.items()}
        reports = compare(tuned, self.tests[name], records=self.cache / name, **self.scoring)
        first = next(iter(reports.evaluations.values()))
        adapted = {key: plain(reports[label].adapted) for label, key in chosen.items()}
        metrics = {"none": plain(first.source)} | adapted
        return {"images": first.images, "class_names": first.class_names, "metrics": metrics}


def setup_of(options: Mapping[str, Any]) -> str:
    """A column of the paper's table 1, such as "pl norm iou"."""
    params = options.get("params") and ("all" if options["params"] == "all" else "norm")
    return " ".join(filter(None, [options["method"], params, options.get("loss")]))


def _curves(grid: Trials) -> dict[str, dict[str, list[float]]]:
    curves: dict[str, Any] = defaultdict(dict)
    for trial in sorted(grid.trials, key=lambda trial: trial.options.get("lr", 0)):
        if "lr" in trial.options:
            curves[setup_of(trial.options)][f"{trial.options['lr']:g}"] = trial.score_by_step
    return dict(sorted(curves.items()))


def _column(trial: Trial) -> int:
    return trial.options.get("steps", 1)


def _mean_scores(trial: Trial, rows: list[int]) -> np.ndarray:
    return np.nanmean(np.array(trial.image_scores)[rows], axis=0)


def _settings(trial: Trial) -> dict[str, Any]:
    return {name: trial.options.get(name) for name in ("lr", "steps")}


def _both(metrics: Any) -> dict[str, float]:
    return {"miou_image": metrics.miou_image, "miou": metrics.miou}
