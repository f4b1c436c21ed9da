"""Running segmenters over a dataset."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any

from torch import nn
from tqdm.auto import tqdm

from sitta_sdk.evaluation.corruptions import SEVERITIES, Corrupted
from sitta_sdk.evaluation.datasets.base import attribute_of
from sitta_sdk.evaluation.records import Records
from sitta_sdk.evaluation.samples import Sample, Scorer, run_image, samples_of
from sitta_sdk.evaluation.shards import Shard
from sitta_sdk.evaluation.summary import Evaluation, Summary
from sitta_sdk.files import PathLike
from sitta_sdk.fingerprint import described_settings, weights_digest
from sitta_sdk.segmenter import TTASegmenter, wrap


def evaluate(segmenter: nn.Module, dataset: Any, **options: Any) -> Evaluation:
    """Judge a wrapper, or a bare model with the default adaptation, beside its source model.

    `dataset` yields (image, mask) pairs. An image is pixels (PIL or uint8), which go through
    `preprocess`, or a float tensor (channels, *spatial) that is ready for the model. A mask is
    class indices (*spatial), or (C, *spatial) of 0 and 1 for multilabel, at any size.

    Keyword Args:
        corruptions: judge corrupted copies instead: names from `CORRUPTIONS`, or "clean".
        severities: of those corruptions; 1, 3 and 5 by default.
        records: a folder for a record of each image. A run with the same folder goes on from it.
        void: the label to ignore beside -1 and -100. By default 255, except where all the masks
            of a binary task are 0 and 255.
        classes: score only these classes, and ignore the pixels of the others.
        class_names: for the table, where the dataset has none.
        count_void_predictions: score a class that is predicted on void pixels alone as 0 in its
            image's mIoU, as the paper's own evaluation does.
        progress: whether to show a progress bar.
        shard: under `torchrun`, whether the processes share the work. All must then make the call,
            and all get the whole result.
    """
    return run({"adapted": segmenter}, dataset, **options)["adapted"][0]


def run(
    models: Mapping[str, nn.Module],
    dataset: Any,
    *,
    corruptions: Sequence[str] = (),
    severities: Sequence[int] = SEVERITIES,
    records: PathLike | None = None,
    void: int | None = None,
    classes: Collection[int] | None = None,
    class_names: Sequence[str] | None = None,
    count_void_predictions: bool = False,
    progress: bool = True,
    shard: bool = True,
) -> dict[str, tuple[Evaluation, Summary]]:
    """Take each image through every segmenter in turn, so that it is read only once."""
    segmenters = {name: wrap(model) for name, model in models.items()}
    scorer = Scorer(dataset, void, classes, count_void_predictions)
    dataset = Corrupted(dataset, corruptions, severities) if corruptions else dataset
    length = len(dataset) if hasattr(dataset, "__len__") else None
    store = open_records(records, segmenters, scorer, length) if records else None
    part = Shard.of_this_process() if shard else Shard()

    summaries = {name: Summary() for name in segmenters}
    total = length and len(range(part.rank, length, part.count))
    samples = samples_of(dataset, part.rank, part.count)
    for sample in tqdm(samples, total=total, unit="image", disable=not progress or part.rank > 0):
        for name, segmenter in segmenters.items():
            make = partial(_record, segmenter, sample, scorer)
            record = store.get_or_make(sample, name, make) if store else make()
            summaries[name].add(record, sample.about)

    merged, *others = part.gather(summaries)
    for other in others:
        for name, summary in other.items():
            merged[name].merge(summary)
    names = class_names or attribute_of(dataset, "class_names")
    return {name: (summary.evaluation(names), summary) for name, summary in merged.items()}


def open_records(
    folder: PathLike, segmenters: Mapping[str, TTASegmenter], scorer: Scorer, length: int | None
) -> Records:
    models = {id(each.wrapped): each.wrapped for each in segmenters.values()}
    digests = {key: weights_digest(model) for key, model in models.items()}
    return Records(
        folder,
        {
            "weights": {name: digests[id(each.wrapped)] for name, each in segmenters.items()},
            "settings": {name: described_settings(each) for name, each in segmenters.items()},
            "scoring": scorer.described(),
            "data": {"images": length},
        },
    )


def _record(segmenter: TTASegmenter, sample: Sample, scorer: Scorer) -> dict[str, Any]:
    result = run_image(segmenter, sample.image)
    label, report = scorer.label(sample, result), result.reports[0]
    return {
        "source": scorer.counts(result.source, label).to_json(),
        "adapted": scorer.counts(result, label).to_json(),
        "task": result.task.name,
        "status": report.status,
        "reason": report.reason,
        "passes": report.passes,
        "seconds": report.seconds,
    }
