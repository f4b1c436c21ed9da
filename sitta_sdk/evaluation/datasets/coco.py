"""COCO as a semantic dataset with the 21 classes of Pascal VOC."""

from __future__ import annotations

import contextlib
import io

import numpy as np
from torchvision.datasets import CocoDetection

from sitta_sdk.evaluation.datasets.base import About, LabelledImages
from sitta_sdk.evaluation.datasets.classes import VOC_IN_COCO, VOC_NAMES
from sitta_sdk.evaluation.datasets.folders import resized_pair
from sitta_sdk.evaluation.datasets.layouts import expect
from sitta_sdk.extras import require
from sitta_sdk.files import PathLike

_FEWEST_PIXELS = 1000


class Coco(LabelledImages):
    """The images of COCO 2017 with over 1,000 pixels of VOC's classes, as the paper reads them.

    The first instance wins where two overlap. `root` holds annotations/ and train2017/ or
    val2017/. With `crop`, the short side is resized to that, and the central square is kept.
    """

    class_names = VOC_NAMES

    def __init__(self, root: PathLike, split: str = "val", *, crop: int | None = None) -> None:
        require("pycocotools", "coco")
        folder, annotations = expect(
            root, "COCO", f"{split}2017", f"annotations/instances_{split}2017.json"
        )
        with contextlib.redirect_stdout(io.StringIO()):
            self._images = CocoDetection(folder, str(annotations))
        self._coco, self._crop = self._images.coco, crop
        self._positions = [
            position
            for position, key in enumerate(self._images.ids)
            if sum(each["area"] for each in self._instances(key)) > _FEWEST_PIXELS
        ]

    def __len__(self) -> int:
        return len(self._positions)

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        position = self._positions[index]
        pixels = np.array(self._images[position][0])
        mask = np.zeros(pixels.shape[:2], np.int64)
        for instance in reversed(self._instances(self._images.ids[position])):
            mask[self._coco.annToMask(instance) > 0] = 1 + VOC_IN_COCO.index(
                instance["category_id"]
            )
        if self._crop is None:
            return pixels, mask
        height, width = (side * self._crop // min(pixels.shape[:2]) for side in pixels.shape[:2])
        pixels, mask = resized_pair(pixels, mask, (height, width))
        top, left = (height - self._crop) // 2, (width - self._crop) // 2
        window = np.s_[top : top + self._crop, left : left + self._crop]
        return pixels[window], mask[window]

    def about(self, index: int) -> About:
        return About(self._coco.imgs[self._images.ids[self._positions[index]]]["file_name"], index)

    def _instances(self, key: int) -> list[dict]:
        return [each for each in self._coco.imgToAnns[key] if each["category_id"] in VOC_IN_COCO]
