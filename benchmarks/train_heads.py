"""Train the heads of hub/: python benchmarks/train_heads.py [NAME ...]

Masks and checkpoints are cached, so a killed run goes on where it was.
"""

from __future__ import annotations

import argparse
from pathlib import Path

import numpy as np
import scenes
import source_models
import splits
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset

from sitta_sdk import IoUEstimator, MaskRefiner, train_iou_estimator, train_refiner
from sitta_sdk.heads.base import Head
from sitta_sdk.training.fit import Schedule, fit
from sitta_sdk.training.masks import Degrading, StoredMask, make_masks

WORK = source_models.CACHE / "heads"
CAMVID = {"attack_steps": 2, "corruptions": 4, "folder": WORK / "camvid"}
# For each model: how many images, and how their masks are degraded.
SOURCES = {
    "voc-cnn": (200, Degrading(2, 3)),
    "voc-dino": (100, Degrading(0, 3, seed=1)),
    "vessels": (130, Degrading(2, 3)),
    "layers": (150, Degrading(2, 3)),
    "mosaic": (80, Degrading(2, 3)),
}
STREETS = {"streets": (200, Degrading(0, 5)), "lanes": (200, Degrading(0, 5, seed=1))}


def masks_of(name: str, count: int, how: Degrading) -> list[list[StoredMask]]:
    if name in scenes.CLASSES:
        segmenter = scenes.segmenter(name)
        images = [scenes.scene(name, 1000 + seed) for seed in range(count)]
    else:
        segmenter, images = source_models.load(name), splits.thinned(splits.source("voc"), count)
    return make_masks(segmenter, images, WORK / "universal", how, progress=True)


class Merged(StoredMask):
    """The same prediction with its classes merged at random, as from a model of a few classes."""

    def read(self, window: tuple[slice, slice]) -> tuple[Tensor, Tensor]:
        logits, target = super().read(window)
        random = np.random.default_rng([int(self.path.stem, 16), self.index])
        groups = torch.from_numpy(random.permutation(len(logits)) % random.integers(2, 11))
        merged = [logits[groups == group].logsumexp(0) for group in groups.unique()]
        return torch.stack(merged) * random.uniform(0.6, 1.2), groups[target].where(target >= 0, -1)


def refiner_masks() -> list[list[StoredMask]]:
    return [masks for name, plan in SOURCES.items() for masks in masks_of(name, *plan)]


def estimator_masks() -> list[list[StoredMask]]:
    """Without merged photos, only streets have few classes, and any absent one seems missed."""
    return [
        masks + [Merged(**vars(mask)) for mask in masks if name.startswith("voc")]
        for name, plan in (SOURCES | STREETS).items()
        for masks in masks_of(name, *plan)
    ]


def universal(kind: type[Head], masks: list[list[StoredMask]], schedule: Schedule) -> Head:
    torch.manual_seed(0)
    head = kind(None)
    print(fit(head, masks, WORK / "universal", schedule))
    return head


def camvid_images() -> ConcatDataset:
    # Neighbouring frames are nearly the same.
    return splits.thinned(splits.source("camvid"), 200)


HEADS = {
    "refiner-universal": lambda: universal(
        MaskRefiner,
        refiner_masks(),
        Schedule(epochs=2, batch_size=4, lr=2e-3, crop=(256, 256), validation=0.04),
    ),
    "diou-universal": lambda: universal(
        IoUEstimator,
        estimator_masks(),
        Schedule(epochs=3, batch_size=8, lr=2e-3, crop=None, validation=0.04),
    ),
    "refiner-camvid": lambda: train_refiner(
        source_models.load("camvid"),
        camvid_images(),
        **CAMVID | {"epochs": 5, "batch_size": 4, "crop": (320, 128), "validation": 0.04},
    ),
    "diou-camvid": lambda: train_iou_estimator(
        source_models.load("camvid"), camvid_images(), **CAMVID | {"epochs": 2, "validation": 0.04}
    ),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(HEADS)}; default: all")
    parser.add_argument("--out", type=Path, default=source_models.HUB)
    options = parser.parse_args()
    for name in options.names or HEADS:
        HEADS[name]().save_pretrained(options.out / name)
