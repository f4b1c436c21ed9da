"""The paper's tables and figures for its own two models, with the published values in brackets.

    python benchmarks/reproduce.py coco --coco COCO --voc VOC
    python benchmarks/reproduce.py gta5 --gta5 GTA5 --cityscapes CITY --acdc ACDC --checkpoint DR2

Without its paths, either command lists what it needs and where to get it. A killed run goes on
from the records in --out.
"""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import deeplab_v2
import findings
import plots
import torch
from published import PUBLISHED
from source_models import IMAGENET_MEAN, IMAGENET_STD
from stages import PAPER_METHODS, Experiment
from torch.utils.data import Subset
from torchvision.models.segmentation import DeepLabV3_ResNet50_Weights, deeplabv3_resnet50

from sitta_sdk import (
    IoUEstimator,
    MaskRefiner,
    Preprocess,
    TTASegmenter,
    train_iou_estimator,
    train_refiner,
)
from sitta_sdk.cli.models import chosen_device
from sitta_sdk.evaluation import datasets
from sitta_sdk.evaluation.corruptions import CLEAN, SEVERITIES, TUNING_CORRUPTIONS, Corrupted
from sitta_sdk.evaluation.datasets.base import about
from sitta_sdk.evaluation.datasets.layouts import ACDC_CONDITIONS
from sitta_sdk.evaluation.tables import plain
from sitta_sdk.files import write_json

SOURCES = {
    "coco": "COCO 2017 (train2017/, val2017/, annotations/), from https://cocodataset.org",
    "voc": "Pascal VOC 2012 (VOCdevkit/), from http://host.robots.ox.ac.uk/pascal/VOC/voc2012",
    "gta5": "GTA5 (images/, labels/), from https://download.visinf.tu-darmstadt.de/data/from_games",
    "cityscapes": "Cityscapes (leftImg8bit/, gtFine/), from https://www.cityscapes-dataset.com",
    "acdc": "ACDC (rgb_anon/, gt/), from https://acdc.vision.ee.ethz.ch",
    "checkpoint": 'the "DR2" DeepLabV2 weights, from https://github.com/naver/oasis',
}
NEEDS = {"coco": ("coco", "voc"), "gta5": ("gta5", "cityscapes", "acdc", "checkpoint")}


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("model", choices=NEEDS)
    for name, source in SOURCES.items():
        add(f"--{name}", type=Path, help=source)
    add("--archive", type=Path, help="the authors' GTA5-C or COCO-C; else corrupted here")
    add("--refiner", help="a head to use; else two are trained, which gives table 6")
    add("--estimator", help="a head to use; else one is trained")
    add("--out", type=Path, default=Path("reproduction"))
    add("--device")
    small = parser.add_argument_group("for a dry run, whose results mean nothing").add_argument
    small("--untrained", action="store_true", help="random weights for the model and new heads")
    small("--shrink", type=int, default=1, help="divide the images' sides by this")
    small("--most", type=int, help="images in each set")
    small("--methods", nargs="+", default=PAPER_METHODS)
    small("--rates", type=int, help="learning rates for each setup")
    small("--steps", type=int, default=10)
    small("--epochs", type=int, default=10)
    options = parser.parse_args(arguments)

    needs = [name for name in NEEDS[options.model] if name != "checkpoint" or not options.untrained]
    missing = [name for name in needs if not (path := getattr(options, name)) or not path.exists()]
    if missing:
        raise SystemExit(
            "\n".join(["Missing:", *(f"  --{name}: {SOURCES[name]}" for name in missing)])
        )
    return options


def coco_parts(options: argparse.Namespace) -> tuple[TTASegmenter, Any, Any, dict[str, Any]]:
    """The model, the images that train the heads, those that are corrupted, and the test sets."""
    published = not (options.untrained or options.checkpoint)
    try:
        weights = "DEFAULT" if published else None
        model = deeplabv3_resnet50(weights=weights, weights_backbone=None, aux_loss=True)
    except OSError as error:
        raise SystemExit(
            f"Missing: torchvision's deeplabv3_resnet50 weights, which did not download ({error}). "
            f"Get them from {DeepLabV3_ResNet50_Weights.DEFAULT.url} and pass --checkpoint."
        ) from None
    if options.checkpoint:
        deeplab_v2.load_weights(model, options.checkpoint)
    train, val = (
        datasets.Coco(options.coco, s, crop=480 // options.shrink) for s in ("train", "val")
    )
    voc = datasets.voc(options.voc, size=None if options.shrink == 1 else _size(options, 375, 500))
    preprocess = Preprocess(mean=IMAGENET_MEAN, std=IMAGENET_STD)
    return TTASegmenter(model, preprocess=preprocess), train, val, {"voc": _part(voc, 0, 500)}


def gta5_parts(options: argparse.Namespace) -> tuple[TTASegmenter, Any, Any, dict[str, Any]]:
    model = deeplab_v2.DeepLabV2()
    if options.checkpoint:
        deeplab_v2.load_weights(model, options.checkpoint)
    gta5 = datasets.gta5(options.gta5, size=_size(options, 720, 1280))
    tests = {"cityscapes": datasets.cityscapes(options.cityscapes, size=_size(options, 512, 1024))}
    for name in ACDC_CONDITIONS:
        size = _size(options, 540, 960)
        tests[f"acdc-{name}"] = datasets.acdc(options.acdc, conditions=[name], size=size)
    tuning = min(40, len(gta5) // 2)
    segmenter = TTASegmenter(model, preprocess=deeplab_v2.PREPROCESS)
    return segmenter, _part(gta5, tuning, len(gta5)), _part(gta5, 0, tuning), tests


def _size(options: argparse.Namespace, height: int, width: int) -> tuple[int, int]:
    return height // options.shrink, width // options.shrink


def _part(dataset: Any, start: int, stop: int | None) -> Subset:
    return Subset(dataset, range(len(dataset))[start:stop])


def tuning_set(options: argparse.Namespace, images: Any) -> Subset:
    """As in the paper's own evaluation, each clean image counts once for each severity."""
    if options.archive:
        copies = datasets.corrupted_archive(options.archive)
    else:
        copies = Corrupted(_part(images, 0, 40), TUNING_CORRUPTIONS)
    clean = [index for index in range(len(copies)) if about(copies, index).corruption == CLEAN]
    return Subset(copies, [*range(len(copies)), *clean * (len(SEVERITIES) - 1)][: options.most])


def heads_for(options: argparse.Namespace, base: TTASegmenter, images: Any) -> dict[str, Any]:
    """Arguments for the experiment: the given heads, or else new ones by the paper's recipe."""
    classes = base.predict(images[0][0]).raw_logits.shape[1]
    shared = {"epochs": options.epochs, "folder": options.out / options.model / "heads"}
    heads, refiners = {"ref": options.refiner, "diou": options.estimator}, {}
    if "ref" in options.methods and not options.refiner:
        start = MaskRefiner(classes, imagenet=not options.untrained)
        for name, labels in (("predictions", False), ("labels", True)):
            refiners[name] = train_refiner(base, images, head=start, labels=labels, **shared)
        # Tables 1 and 3 use the better one of table 6.
        heads["ref"] = refiners["labels" if options.model == "gta5" else "predictions"]
    if "diou" in options.methods and not options.estimator:
        start = IoUEstimator(classes, imagenet=not options.untrained)
        heads["diou"] = train_iou_estimator(base, images, head=start, **shared)
    return {"heads": heads, "refiners": refiners}


def main(arguments: Sequence[str] | None = None) -> None:
    options = parse(arguments)
    torch.manual_seed(0)
    segmenter, train, source, tests = {"coco": coco_parts, "gta5": gta5_parts}[options.model](
        options
    )
    base = segmenter.with_options(method="none", precision="fp32", guard=False)
    base.to(chosen_device(options.device))
    folder, tuning = options.out / options.model, tuning_set(options, source)
    result = Experiment(
        base,
        tuning,
        {name: _part(test, 0, options.most) for name, test in tests.items()},
        folder,
        methods=options.methods,
        steps=options.steps,
        rates=options.rates,
        # Two more habits of the paper's own evaluation.
        scoring={"count_void_predictions": True},
        norm=[
            name for name, _ in base.wrapped.named_parameters() if ".bn" in name or "norm" in name
        ],
        **heads_for(options, base, _part(train, 0, options.most or 500)),
    ).run()
    write_json(folder / "results.json", plain(result))
    plots.draw_all(result, base, tuning[0][0], folder)
    if options.untrained:
        print("The model is untrained: the measured values below mean nothing.\n")
    print(findings.paper_tables(result, PUBLISHED[options.model]))
    print(f"\nPublished values are in brackets. The figures are in {folder}.")


if __name__ == "__main__":
    try:
        main()
    except (FileNotFoundError, ValueError) as fault:
        raise SystemExit(f"Error: {fault}") from None
