"""The paper's study on models that train in minutes: python benchmarks/study.py --size quick

Every run on every image is cached, so a killed study goes on where it was.
"""

from __future__ import annotations

import argparse
import time
from dataclasses import dataclass, replace
from pathlib import Path

import findings
import plots
import results
import source_models
import splits
from stages import Experiment

from sitta_sdk import train_refiner


@dataclass(frozen=True)
class Size:
    """Images to tune on, to test on in each set, and to fine-tune the refiners of table 6 on."""

    tuning: int
    tests: int
    refiners: int
    crop: int | None
    steps: int = 10
    rates: int | None = None


SIZES = {
    "quick": Size(tuning=10, tests=6, refiners=4, crop=128, steps=4, rates=2),
    "medium": Size(tuning=45, tests=16, refiners=12, crop=256),
    "full": Size(tuning=60, tests=200, refiners=100, crop=288),
}


def experiment(model: str, size_name: str) -> Experiment:
    size, recipe = SIZES[size_name], source_models.RECIPES[model]
    if model == "voc-dino":
        # It is the slowest model by far.
        size = replace(size, tuning=size.tuning // 3, tests=size.tests // 3)
    cache = source_models.CACHE / "study" / f"{model}-{size_name}"
    base = source_models.load(model, "none", guard=False)
    # The images come at the model's scale, so that a crop is not enlarged again.
    base = base.with_options(preprocess=replace(base.options.preprocess, size=None))

    def prepared(dataset: object, most: int) -> splits.Cropped:
        return splits.Cropped(splits.thinned(dataset, most), size.crop, recipe.size)

    source = prepared(splits.source(recipe.benchmark), size.refiners)
    training = {"head": "refiner-universal", "epochs": 1, "attack_steps": 3, "folder": cache}
    heads = {
        "ref": source_models.HUB / f"refiner-{model}",
        "diou": source_models.HUB / f"diou-{model}",
    }
    return Experiment(
        base,
        splits.tuning(recipe.benchmark, size.tuning, size.crop, recipe.size),
        {name: prepared(test, size.tests) for name, test in splits.tests(recipe.benchmark).items()},
        cache,
        steps=size.steps,
        rates=size.rates,
        heads={method: folder for method, folder in heads.items() if folder.exists()},
        refiners={
            "predictions": train_refiner(base, source, labels=False, **training),
            "labels": train_refiner(base, source, **training),
        },
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=SIZES, default="quick")
    parser.add_argument("--models", nargs="+", default=list(source_models.RECIPES))
    parser.add_argument("--figures", type=Path, default=Path(__file__).parent / "figures")
    options = parser.parse_args()
    for model in options.models:
        began, name = time.perf_counter(), f"{model}-{options.size}"
        planned = experiment(model, options.size)
        result = planned.run()
        results.save(f"study-{name}", result)
        plots.draw_all(result, planned.base, planned.tuning[0][0], options.figures / name)
        print(
            f"\n# {name}, {time.perf_counter() - began:.0f} s\n\n{findings.paper_tables(result)}\n"
        )
        for claim, verdict in findings.claims(result).items():
            print(f"{claim}? {verdict}", flush=True)


if __name__ == "__main__":
    main()
