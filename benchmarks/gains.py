"""Each method's gain at its defaults, on the test sets: python benchmarks/gains.py"""

from __future__ import annotations

import argparse

import results
import source_models
import splits

from sitta_sdk import evaluate
from sitta_sdk.evaluation.tables import plain

KEPT = ("images", "source", "adapted", "gain", "harmed", "fallen_back", "passes")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=list(source_models.RECIPES))
    parser.add_argument("--methods", nargs="+", default=["auto", "stats", "pl"])
    parser.add_argument("--sets", nargs="+", help="such as CamVid-C; all by default")
    parser.add_argument("--most", type=int, help="take at most this many images of each set")
    options = parser.parse_args()

    for model in options.models:
        base = source_models.load(model)
        for method in options.methods:
            if method == "stats" and model == "voc-dino":
                continue
            for name, dataset in splits.tests(source_models.RECIPES[model].benchmark).items():
                if options.sets and name not in options.sets:
                    continue
                segmenter = base.with_options(method=method)
                report = evaluate(segmenter, splits.thinned(dataset, options.most))
                gains = " and ".join(map(str, report.gain.values()))
                print(
                    f"{model}, {name}, {method}: {gains}; {report.harmed:.1f}% harmed", flush=True
                )
                stored = results.load("gains")
                row = {key: plain(getattr(report, key)) for key in KEPT}
                stored.setdefault("models", {}).setdefault(model, {}).setdefault(name, {})[
                    method
                ] = row
                results.save("gains", stored)


if __name__ == "__main__":
    main()
