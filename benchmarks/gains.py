"""Gains on the test sets: python benchmarks/gains.py

A method may carry options, as in `pl,lr=0.05,steps=8` or `ref,head=hub/refiner-camvid`.
"""

from __future__ import annotations

import argparse
import json
from typing import Any

import results
import source_models
import splits

from sitta_sdk import TTASegmenter, evaluate
from sitta_sdk.evaluation.tables import plain


def options_of(method: str) -> dict[str, Any]:
    name, *pairs = method.split(",")
    options = dict(pair.split("=") for pair in pairs)
    numbers = {key: json.loads(options[key]) for key in ("lr", "steps", "guard") if key in options}
    return {"method": name} | options | numbers


def measure(segmenter: TTASegmenter, dataset: Any) -> dict[str, Any]:
    report = plain(evaluate(segmenter, dataset))
    for side in ("source", "adapted"):
        report[side] = {key: report[side][key] for key in ("miou_image", "miou", "iou_by_class")}
    kept = ("images", "source", "adapted", "gain", "harmed", "fallen_back", "passes")
    return {key: report[key] for key in kept}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=list(source_models.RECIPES))
    parser.add_argument("--methods", nargs="+", default=["auto"])
    parser.add_argument("--sets", nargs="+", help="such as CamVid-C; all by default")
    parser.add_argument("--most", type=int, help="take a fixed random sample of each set")
    options = parser.parse_args()

    for model in options.models:
        base = source_models.load(model)
        for name, dataset in splits.tests(source_models.RECIPES[model].benchmark).items():
            sample = splits.thinned(dataset, options.most)
            title = name if sample is dataset else f"{name} (sample)"
            for method in options.methods if name in (options.sets or [name]) else ():
                row = measure(base.with_options(**options_of(method)), sample)
                gains = " / ".join(f"{gain['value']:+.2f}" for gain in row["gain"].values())
                print(f"{model}, {title}, {method}: {gains}", flush=True)
                models = results.load("gains").get("models", {})
                models.setdefault(model, {}).setdefault(title, {})[method] = row
                results.save("gains", {"models": models})


if __name__ == "__main__":
    main()
