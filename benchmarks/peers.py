"""The default against methods that are tuned for each model: python benchmarks/peers.py

The paper's methods get the best settings of the model's study, and the other peers a search on the
tuning split. Then all run on one sample of the shifted test set.
"""

from __future__ import annotations

import argparse
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import results
import source_models
import splits
from baselines import FlipAndScale, SelfAdaptation
from matplotlib.figure import Figure
from stages import PAPER_METHODS
from timing import Arithmetic

from sitta_sdk import TTASegmenter, evaluate, tune
from sitta_sdk.evaluation.trials import search_space


@dataclass(frozen=True)
class Plan:
    """`late` is the layers after the second stage, which Self-adaptation trains."""

    test_set: str
    images: int
    late: tuple[str, ...]


_DECODER = ("decoder", "segmentation_head")
PLANS = {
    "camvid": Plan("CamVid-C", 24, ("encoder.model.layer[34]", *_DECODER)),
    "retina": Plan("CHASE_DB1", 6, _DECODER),
    "voc-cnn": Plan("VOC-C", 24, ("encoder.model.blocks.[3-6]", *_DECODER)),
    "voc-dino": Plan("VOC-C", 12, ("encoder.encoder.layer.[6-9]", "*.layer.1[01]", "head")),
}
TUNING_IMAGES, TUNING_CROP = 16, 192


def candidates(model: str, base: TTASegmenter) -> dict[str, list[dict[str, Any]]]:
    shares = (0.0,) if model == "voc-dino" else (0.02, 0.1, 0.2)
    found = {
        "self-adaptation": [
            {"method": SelfAdaptation(share), "lr": lr, "steps": 10, "params": PLANS[model].late}
            for share in shares
            for lr in (5e-4, 5e-3, 5e-2)
        ],
        "flip-and-scale": [
            {"method": FlipAndScale(scales)}
            for scales in ((1.0,), (0.5, 0.75, 1.0), (0.75, 1.0, 1.25))
        ],
    }
    heads = {"ref": f"refiner-{model}", "diou": f"diou-{model}"}
    studies = (results.load(f"study-{model}-{size}") for size in ("full", "medium", "quick"))
    best_first = next(filter(None, studies))["setups"]
    for method in PAPER_METHODS:
        head = source_models.HUB / heads.get(method, "none")
        own = {"head": head} if head.exists() else {}
        name = next(name for name in best_first if name.split()[0] == method)
        best = dict(zip(("method", "params", "loss"), name.split(), strict=False))
        found[method] = [best | own | {key: best_first[name][key] for key in ("lr", "steps")}]
    if "head" not in found["diou"][0]:
        # A rate suits one estimator only, and a stored study does not say which it had.
        found["diou"] = search_space(base, "diou", steps=4)
    return found


def tuned(model: str, base: TTASegmenter, space: list[dict[str, Any]]) -> dict[str, Any]:
    if len(space) == 1:
        return space[0]
    recipe = source_models.RECIPES[model]
    # The images come at the model's scale, so that a crop is not enlarged again.
    cropped = base.with_options(preprocess=replace(base.options.preprocess, size=None))
    images = splits.tuning(recipe.benchmark, TUNING_IMAGES, TUNING_CROP, recipe.size)
    records = source_models.CACHE / "peers" / model
    search = {"candidates": space, "corruptions": (), "records": records, "progress": False}
    options = vars(tune(cropped, images, **search).options)
    return {name: options[name] for name in space[0]}


def measure(model: str) -> dict[str, Any]:
    plan, base = PLANS[model], source_models.load(model, "none")
    unguarded = base.with_options(guard=False)
    spaces = candidates(model, unguarded)
    chosen = {name: tuned(model, unguarded, space) for name, space in spaces.items()}
    segmenters = {name: unguarded.with_options(**options) for name, options in chosen.items()}
    own = ["none", "auto"] + ["stats"] * (model != "voc-dino")
    segmenters |= {name: base.with_options(method=name) for name in own}
    test = splits.tests(source_models.RECIPES[model].benchmark)[plan.test_set]
    sample, rows, operations = list(splits.thinned(test, plan.images)), {}, {}
    for name, segmenter in segmenters.items():
        with Arithmetic() as counter:
            evaluation = evaluate(segmenter, sample)
        operations[name] = counter.operations
        shown = _shown(chosen.get(name, {}))
        rows[name] = {
            "settings": ", ".join(f"{key}={value}" for key, value in shown.items()),
            "gain": evaluation.gain,
            "harmed": evaluation.harmed,
        }
    plain = operations.pop("none")
    rows = {name: rows[name] | {"cost": count / plain} for name, count in operations.items()}
    return rows | {"set": f"{plan.test_set}, {len(sample)} images"}


def _shown(options: dict[str, Any]) -> dict[str, Any]:
    method = options.get("method", "")
    shown = {key: options[key] for key in ("params", "loss", "lr", "steps") if key in options}
    if isinstance(method, str):
        return shown
    return vars(method) | {key: shown[key] for key in ("lr", "steps") if key in shown}


def plot(models: dict[str, Any]) -> Figure:
    figure = Figure(figsize=(3.6 * len(models), 6), layout="constrained")
    grid = figure.subplots(2, len(models), squeeze=False, sharex=True)
    styles: dict[str, Any] = {}
    for panels, (model, rows) in zip(grid.T, models.items(), strict=True):
        panels[0].set_title(f"{model}: {rows['set']}", fontsize=10)
        for panel, metric in zip(panels, ("miou_image", "miou"), strict=True):
            panel.axhline(0, color="0.7", linewidth=0.8)
            for name in sorted(rows.keys() - {"set"}):
                number = styles.setdefault(name, len(styles))
                style = {
                    "color": f"C{number}",
                    "marker": "*" if name == "auto" else "osD^v"[number % 5],
                }
                point = rows[name]["cost"], rows[name]["gain"][metric]["value"]
                panel.scatter(*point, s=180 if name == "auto" else 45, label=name, **style)
    grid[0, 0].set_xscale("log")
    grid[0, 0].set_xticks([2, 5, 10, 20, 50], ["2", "5", "10", "20", "50"])
    grid[0, 0].set_xticks([], minor=True)
    grid[0, 0].set_ylabel("gain in mIoU per image")
    grid[1, 0].set_ylabel("gain in mIoU of dataset")
    figure.supxlabel("arithmetic, in plain forward passes", fontsize=10)
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside right center")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="*", default=list(PLANS))
    for model in parser.parse_args().models:
        results.update("peers", model, measure(model))
    stored = results.load("peers")
    models = {name: stored[name] for name in PLANS if name in stored}
    plot(models).savefig(Path(__file__).parents[1] / "docs" / "gain-against-cost.png", dpi=80)


if __name__ == "__main__":
    main()
