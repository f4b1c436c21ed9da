"""The search for the best settings on corrupted copies of labelled images."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

import numpy as np
from torch import nn
from tqdm.auto import tqdm

from sitta_sdk.engine.method import Method
from sitta_sdk.evaluation.corruptions import SEVERITIES, TUNING_CORRUPTIONS, Corrupted
from sitta_sdk.evaluation.datasets.base import about
from sitta_sdk.evaluation.runner import open_records
from sitta_sdk.evaluation.samples import Sample, Scorer
from sitta_sdk.evaluation.trials import Candidate, Trials, search_space
from sitta_sdk.files import PathLike
from sitta_sdk.options import check_choice
from sitta_sdk.segmenter import TTASegmenter, wrap

METRICS = ("miou_image", "miou", "miou_class", "dice", "foreground_dice", "accuracy")
# Each round's share of the images, and of the candidates that see them: a seventh of the grid.
_ROUNDS = {
    "halving": ((1 / 15, 1.0), (1 / 6, 1 / 4), (1 / 2, 1 / 10), (1.0, 1 / 20)),
    "grid": ((1.0, 1.0),),
}


def tune(
    segmenter: nn.Module,
    dataset: Any,
    *,
    methods: Sequence[str | Method] | None = None,
    metric: str = "miou_image",
    search: str = "halving",
    budget: int = 1200,
    steps: int = 10,
    corruptions: Sequence[str] = TUNING_CORRUPTIONS,
    severities: Sequence[int] = SEVERITIES,
    candidates: Sequence[dict[str, Any]] | None = None,
    records: PathLike | None = None,
    void: int | None = None,
    classes: Collection[int] | None = None,
    count_void_predictions: bool = False,
    progress: bool = True,
) -> TTASegmenter:
    """A new wrapper with the best method and settings; print its `trials` for the table.

    Args:
        segmenter: a wrapper, whose other options are kept, or a bare model.
        dataset: (image, mask) pairs from the source domain, as for `evaluate`.
        methods: the methods to try; by default all that can work on the model.
        metric: one of `METRICS`.
        search: "halving" drops weak candidates after a few images; "grid" runs all on all.
        budget: the most images, corrupted copies counted, that a candidate is judged on.
        steps: the most gradient steps. Every smaller number is scored in the same run.
        corruptions, severities: the shifts to tune for; `()` takes the images as they are.
        candidates: options for the wrapper to try, in place of `search_space`.
        records, void, classes, count_void_predictions, progress: as for `evaluate`.
    """
    check_choice("metric", metric, METRICS)
    check_choice("search", search, _ROUNDS)
    dataset = dataset if hasattr(dataset, "__len__") else list(dataset)
    if min(len(dataset), budget, steps) < 1:
        raise ValueError("Tuning needs at least one image, and a `budget` and `steps` from 1 up.")
    base, scorer = wrap(segmenter), Scorer(dataset, void, classes, count_void_predictions)
    dataset = Corrupted(dataset, corruptions, severities) if corruptions else dataset
    order = _mixed_order(dataset)[:budget]
    space = candidates or search_space(base, methods, steps)
    field = {each.name: each for each in (Candidate(base, options, metric) for options in space)}
    wrappers = {name: candidate.segmenter for name, candidate in field.items()}
    store = open_records(records, wrappers, scorer, len(dataset)) if records else None

    rounds = _schedule(search, len(order), len(field))
    total, ranking = sum(len(images) * running for images, running in rounds), list(field)
    with tqdm(total=total, unit="run", disable=not progress) as bar:
        for images, running in rounds:
            for index in (order[position] for position in images):
                sample = Sample.of(dataset, index, dataset[index])
                for name in ranking[:running]:
                    make = partial(field[name].record, sample, scorer)
                    field[name].add(store.get_or_make(sample, name, make) if store else make())
                    bar.update()
            ranking[:running] = sorted(ranking[:running], key=lambda name: _rank(field[name]))

    tuned = base.with_options(**field[ranking[0]].best_options())
    tuned.trials = Trials(metric, [field[name].trial() for name in ranking], order)
    return tuned


def _rank(candidate: Candidate) -> tuple[float, float]:
    """The higher score first; of equal ones, the cheaper."""
    trial = candidate.trial()
    return -float(np.nan_to_num(trial.score)), trial.passes


def _schedule(search: str, images: int, candidates: int) -> list[tuple[range, int]]:
    """For each round, the positions of its new images and how many candidates still run."""
    rounds, seen = [], 0
    for image_share, candidate_share in _ROUNDS[search]:
        end = math.ceil(images * image_share)
        running = min(candidates, max(2, math.ceil(candidates * candidate_share)))
        rounds.append((range(seen, end), running))
        seen = end
    return rounds


def _mixed_order(dataset: Any) -> list[int]:
    """A fixed shuffle that takes the corruptions in turn, so that any beginning has all kinds."""
    turns: dict[str | None, int] = defaultdict(int)
    keyed = []
    for index in np.random.default_rng(0).permutation(len(dataset)).tolist():
        kind = about(dataset, index).corruption
        turns[kind] += 1
        keyed.append((kind, turns[kind], index))
    keyed.sort(key=lambda each: (each[1] - 0.5) / turns[each[0]])
    return [index for _, _, index in keyed]
