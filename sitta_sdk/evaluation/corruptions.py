"""The ten ImageNet-C corruptions of the paper's table 5, on pixels."""

from __future__ import annotations

import threading
import zlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from sitta_sdk.evaluation.datasets.base import About, LabelledImages, about, is_model_input
from sitta_sdk.extras import require
from sitta_sdk.images import Photo, read_pixels

CORRUPTIONS = (
    "brightness",
    "contrast",
    "frost",
    "fog",
    "gaussian_noise",
    "shot_noise",
    "spatter",
    "defocus_blur",
    "gaussian_blur",
    "jpeg",
)
CLEAN = "clean"
# The paper tunes without frost, and with the clean images.
TUNING_CORRUPTIONS = (CLEAN, *(name for name in CORRUPTIONS if name != "frost"))
SEVERITIES = (1, 3, 5)

_NUMPY_GENERATOR = threading.Lock()


def corrupt(photo: Photo, name: str, severity: int, *, seed: int = 0) -> np.ndarray:
    """A corrupted uint8 copy (H, W, channels). It depends on nothing but the arguments."""
    _check(name, severity)
    pixels = read_pixels(photo)
    if name == CLEAN:
        return pixels
    if min(pixels.shape[:2]) < 32 or pixels.shape[2] not in (1, 3):
        raise ValueError(
            f"Corruptions need grey or RGB pixels of 32×32 or more; got {pixels.shape}. "
            "Convert or enlarge the image, or work without corruptions."
        )
    library = require("imagecorruptions", "corruptions")
    key = zlib.crc32(f"{name} {severity} {seed}".encode(), zlib.crc32(pixels.tobytes()))
    # The library draws from NumPy's global generator, which is lent and then put back.
    with _NUMPY_GENERATOR:
        state = np.random.get_state()
        np.random.seed(key)
        try:
            corrupted = library.corrupt(pixels, severity, name.replace("jpeg", "jpeg_compression"))
        finally:
            np.random.set_state(state)
    if pixels.shape[2] == 1:
        return corrupted.mean(2, keepdims=True).round().astype(np.uint8)
    return corrupted


class Corrupted(LabelledImages):
    """Corrupted copies of a dataset's images, each with the original's mask.

    Args:
        dataset: pairs of pixels and mask, with a length.
        corruptions: names from `CORRUPTIONS`, and "clean" for the image as it is.
        severities: from 1 to 5.
        per_image: give each image only this many of the conditions, in a fixed rotation.
        seed: changes the random draws, which otherwise follow from the pixels.
    """

    def __init__(
        self,
        dataset: Any,
        corruptions: Sequence[str] = CORRUPTIONS,
        severities: Sequence[int] = SEVERITIES,
        *,
        per_image: int | None = None,
        seed: int = 0,
    ) -> None:
        names = [corruptions] if isinstance(corruptions, str) else corruptions
        self.conditions = [(name, level) for name in names if name != CLEAN for level in severities]
        self.conditions += [(CLEAN, 0)] * (CLEAN in names)
        for condition in self.conditions:
            _check(*condition)
        self.per_image = len(self.conditions) if per_image is None else per_image
        if not 0 < self.per_image <= len(self.conditions):
            raise ValueError(
                f"Asked for {self.per_image} of {len(self.conditions)} conditions for each image. "
                "Give at least one corruption and severity, and a `per_image` within their number."
            )
        self.dataset = dataset if hasattr(dataset, "__len__") else list(dataset)
        self.seed = seed

    def __len__(self) -> int:
        return len(self.dataset) * self.per_image

    def __getitem__(self, index: int) -> tuple[np.ndarray, Any]:
        original, name, severity = self._locate(index)
        image, mask = self.dataset[original]
        if is_model_input(image):
            raise ValueError(
                "The dataset's images are float tensors ready for the model, which cannot be "
                "corrupted. Yield pixels (PIL or uint8) and give the wrapper a `preprocess`, or "
                "pass corruptions=() to use the images as they are."
            )
        return corrupt(read_pixels(image, upright=False), name, severity, seed=self.seed), mask

    def about(self, index: int) -> About:
        original, name, severity = self._locate(index)
        return replace(about(self.dataset, original), corruption=name, severity=severity)

    def _locate(self, index: int) -> tuple[int, str, int]:
        original, copy = divmod(range(len(self))[index], self.per_image)
        # An image's copies lie far apart in the list, so that they differ in kind.
        turn = original + copy * len(self.conditions) // self.per_image
        return original, *self.conditions[turn % len(self.conditions)]


def _check(name: str, severity: int) -> None:
    if name not in (CLEAN, *CORRUPTIONS):
        raise ValueError(f"Unknown corruption {name!r}. Choose from: {', '.join(CORRUPTIONS)}.")
    if name != CLEAN and severity not in range(1, 6):
        raise ValueError(f"severity={severity!r} is not valid: give a whole number from 1 to 5.")
