"""The source, tuning and test splits of the three benchmarks, from the folder $SITTA_DATA."""

from __future__ import annotations

import os
import random
from pathlib import Path
from typing import Any

from torch.utils.data import ConcatDataset, Subset

from sitta_sdk.evaluation import datasets
from sitta_sdk.evaluation.corruptions import TUNING_CORRUPTIONS, Corrupted
from sitta_sdk.evaluation.datasets.base import About, LabelledImages, about
from sitta_sdk.evaluation.datasets.folders import resized_pair

HELD_OUT = 0.15


class Cropped(LabelledImages):
    """Images at the model's scale (`short_side`), cut to a central square to save time."""

    def __init__(
        self, dataset: Any, side: int | None = None, short_side: int | None = None
    ) -> None:
        self.dataset, self.side, self.short_side = dataset, side, short_side

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        image, mask = self.dataset[index]
        if self.short_side:
            size = tuple(n * self.short_side // min(mask.shape) for n in mask.shape)
            image, mask = resized_pair(image, mask, size)
        margins = [max(0, n - (self.side or n)) // 2 for n in mask.shape]
        window = tuple(slice(m, m + self.side if self.side else None) for m in margins)
        return image[window], mask[window]

    def about(self, index: int) -> About:
        return about(self.dataset, index)


def data_root() -> Path:
    if "SITTA_DATA" not in os.environ:
        raise SystemExit(
            "Set SITTA_DATA to a folder with camvid/, voc/, coco/ and retina/; "
            "docs/benchmarks.md describes them."
        )
    return Path(os.environ["SITTA_DATA"])


def _camvid(sequence: str) -> Any:
    return datasets.camvid(data_root() / "camvid", "train+val+test", sequence=sequence)


def _drive(half: str) -> Any:
    root = data_root() / "retina" / "DRIVE"
    drive = datasets.ImageFolder(root / "images", root / "manual")
    return Subset(drive, [n for n, path in enumerate(drive.images) if path.stem.endswith(half)])


def source(benchmark: str, held_out: bool = False) -> Any:
    """The training images, or the last 15% of each of their parts, which no training sees."""
    if benchmark == "camvid":
        parts = [_camvid("0006R0"), _camvid("0016E5")]
    elif benchmark == "voc":
        parts = [datasets.voc(data_root() / "voc", "train")]
        parts += [datasets.Coco(data_root() / "coco", split) for split in ("train", "val")]
    else:
        parts = [_drive("_training")]
    cuts = [len(part) - round(HELD_OUT * len(part)) for part in parts]
    return ConcatDataset(
        Subset(part, range(cut, len(part)) if held_out else range(cut))
        for part, cut in zip(parts, cuts, strict=True)
    )


def tuning(benchmark: str, images: int, *cropping: int | None) -> Any:
    """That many copies of the held-out images, corrupted or clean."""
    held_out = source(benchmark, held_out=True)
    copies = -(-images // len(held_out))
    return thinned(
        Corrupted(Cropped(held_out, *cropping), TUNING_CORRUPTIONS, per_image=copies), images
    )


def tests(benchmark: str) -> dict[str, Any]:
    """The test sets by name. A "-C" set gives each image two of the 30 conditions in rotation."""
    if benchmark == "camvid":
        day = _camvid("Seq05VD")
        return {"CamVid": day, "CamVid-C": Corrupted(day, per_image=2), "dusk": _camvid("0001TP")}
    if benchmark == "voc":
        val = datasets.voc(data_root() / "voc", "val")
        return {"VOC": val, "VOC-C": Corrupted(val, per_image=2)}
    root = data_root() / "retina" / "CHASEDB"
    chase = datasets.ImageFolder(root / "images", root / "manual", mask_suffix="_1stHO")
    return {"DRIVE": _drive("_test"), "CHASE_DB1": chase}


def thinned(dataset: Any, most: int | None) -> Any:
    """At most `most` items, the same ones each time."""
    if most is None or len(dataset) <= most:
        return dataset
    # At random, since an even stride would fall in step with the rotation of corruptions.
    return Subset(dataset, sorted(random.Random(0).sample(range(len(dataset)), most)))
