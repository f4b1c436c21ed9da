"""The heads used alone, on test sets: python benchmarks/heads.py

For refiners, the gain as post-processing. For estimators, the Spearman correlation with each
image's true mIoU, beside that of the mean entropy. And the time of one call at 21 classes.
"""

from __future__ import annotations

import argparse
import timeit
from typing import Any

import results
import source_models
import splits
import torch
from scipy.stats import spearmanr
from tqdm import tqdm

from sitta_sdk import IoUEstimator, MaskRefiner, TTASegmenter
from sitta_sdk.adapters.preprocess import model_input
from sitta_sdk.evaluation.metrics import REPLICATES, Tally
from sitta_sdk.evaluation.samples import Scorer, samples_of
from sitta_sdk.evaluation.tables import plain
from sitta_sdk.losses import entropy
from sitta_sdk.results import Prediction


def heads_of(kind: Any, prefix: str, model: str) -> dict[str, Any]:
    folders = (source_models.HUB / f"{prefix}-{name}" for name in ("universal", model))
    return {folder.name: kind.from_pretrained(folder) for folder in folders if folder.exists()}


@torch.no_grad()
def alone(model: str, segmenter: TTASegmenter, dataset: Any) -> dict[str, Any]:
    refiners, estimators = (
        heads_of(MaskRefiner, "refiner", model),
        heads_of(IoUEstimator, "diou", model),
    )
    tallies = {name: Tally(REPLICATES) for name in ("source", *refiners)}
    scores: dict[str, list[float]] = {name: [] for name in ("true", "entropy", *estimators)}
    scorer = Scorer(dataset)
    for sample in tqdm(samples_of(dataset), model, len(dataset)):
        source = segmenter.adapt(model_input(segmenter.options.preprocess, sample.image))
        label, probabilities = scorer.label(sample, source), source.probabilities
        counts = scorer.counts(source, label)
        tallies["source"].add(counts, sample.about.group)
        for name, refiner in refiners.items():
            refined = Prediction(refiner(probabilities), source.size, source.task)
            tallies[name].add(scorer.counts(refined, label), sample.about.group)
        scores["true"].append(counts.miou)
        scores["entropy"].append(-float(entropy(source.task, source.logits)))
        for name, estimator in estimators.items():
            scores[name].append(float(estimator(probabilities)))
    true = scores.pop("true")
    return {
        "images": len(true),
        "gain": {name: plain(tallies[name].gain_over(tallies["source"])) for name in refiners},
        "spearman": {name: spearmanr(true, values).statistic for name, values in scores.items()},
    }


@torch.no_grad()
def seconds() -> dict[str, float]:
    probabilities = torch.randn(1, 21, 384, 512).softmax(1)
    heads = {
        "refiner-universal": MaskRefiner(),
        "diou-universal": IoUEstimator(),
        "the paper's refiner": MaskRefiner(21),
    }
    return {
        name: min(timeit.repeat(lambda head=head: head.eval()(probabilities), number=1, repeat=7))
        for name, head in heads.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="*", default=list(source_models.RECIPES))
    parser.add_argument("--most", type=int, default=100, help="images of each shifted set")
    options, stored = parser.parse_args(), results.load("heads")
    for model in options.models:
        segmenter = source_models.load(model, "none")
        tests = splits.tests(source_models.RECIPES[model].benchmark)
        if model == "retina":
            tests["DRIVE-C"] = splits.Corrupted(tests["DRIVE"], per_image=2)
        for name, dataset in list(tests.items())[1:]:
            row = alone(model, segmenter, splits.thinned(dataset, options.most))
            stored.setdefault("models", {}).setdefault(model, {})[name] = row
            print(model, name, row, flush=True)
    results.save("heads", stored | {"seconds": seconds()})


if __name__ == "__main__":
    main()
