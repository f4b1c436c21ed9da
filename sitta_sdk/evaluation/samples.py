"""One labelled image of any dataset: feeding it to a wrapper, and judging the prediction."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from sitta_sdk.evaluation.datasets.base import (
    About,
    about,
    attribute_of,
    is_built_in,
    is_model_input,
)
from sitta_sdk.evaluation.datasets.masks import USUAL_VOID, mask_values, white_of, whole_numbers
from sitta_sdk.evaluation.metrics import VOID, Counts
from sitta_sdk.images import read_pixels
from sitta_sdk.prefetch import prefetched
from sitta_sdk.results import Prediction, Result, Step
from sitta_sdk.segmenter import TTASegmenter

# The default `ignore_index` of PyTorch's losses.
_TORCH_VOID = -100


@dataclass(frozen=True)
class Sample:
    """`image` is uint8 pixels (H, W, channels), or a float tensor that is ready for the model."""

    index: int
    about: About
    image: np.ndarray | Tensor
    mask: np.ndarray

    @classmethod
    def of(cls, dataset: Any, index: int, item: Any) -> Sample:
        described = about(dataset, index)
        if not isinstance(item, (tuple, list)) or len(item) != 2:
            raise TypeError(
                f"A dataset yields (image, mask) pairs, but {described.name} is a "
                f"{type(item).__name__}. Wrap the dataset so that it returns the two."
            )
        image, mask = item
        if is_model_input(image):
            image = torch.as_tensor(image).detach()
        else:
            # An image in memory is paired as it is; a file is read as `predict` reads it.
            image = read_pixels(image, upright=not isinstance(image, Image.Image))
        return cls(index, described, image, _mask_array(mask, described.name))

    @cached_property
    def digest(self) -> str:
        image = self.image.float().cpu().numpy() if isinstance(self.image, Tensor) else self.image
        content = hashlib.sha256(repr((image.shape, self.mask.shape)).encode())
        content.update(image.tobytes())
        content.update(self.mask.tobytes())
        return content.hexdigest()[:16]


def run_image(
    segmenter: TTASegmenter,
    image: np.ndarray | Tensor,
    on_step: Callable[[Step], None] | None = None,
) -> Result:
    """Adapt to a sample's image, whichever kind it is."""
    if isinstance(image, Tensor):
        return segmenter.adapt(segmenter.as_model_input(image[None]), on_step=on_step)
    return segmenter.predict(image, on_step=on_step)


def samples_of(dataset: Any, first: int = 0, stride: int = 1) -> Iterator[Sample]:
    if isinstance(dataset, torch.utils.data.DataLoader):
        raise TypeError("Pass the dataset itself, `loader.dataset`: images are adapted one by one.")
    if hasattr(dataset, "__len__") and not isinstance(dataset, torch.utils.data.IterableDataset):
        items: Any = ((index, dataset[index]) for index in range(first, len(dataset), stride))
    else:
        items = itertools.islice(enumerate(dataset), first, None, stride)
    samples = (Sample.of(dataset, index, item) for index, item in items)
    return prefetched(samples) if is_built_in(dataset) else samples


def _mask_array(mask: Any, name: str) -> np.ndarray:
    if isinstance(mask, Image.Image):
        return mask_values(mask, name)
    return whole_numbers(np.asarray(mask.cpu() if isinstance(mask, Tensor) else mask), name)


@dataclass(frozen=True)
class Scorer:
    """Judges predictions against a dataset's masks, at each mask's own size."""

    dataset: Any = field(repr=False)
    void: int | None = None
    classes: Collection[int] | None = None
    count_void_predictions: bool = False

    def label(self, sample: Sample, prediction: Prediction) -> Tensor:
        """The sample's mask in the form of the prediction's, with `VOID` where it is ignored."""
        mask, channels = torch.from_numpy(sample.mask), prediction.raw_logits.shape[1]
        axes, multilabel = len(prediction.size), prediction.task.name == "multilabel"
        mask = mask[None] if mask.ndim == axes else mask
        if mask.ndim != axes + 1 or len(mask) != (channels if multilabel else 1):
            wanted = f"({channels}, *spatial) of 0 and 1" if multilabel else "(*spatial) of classes"
            raise ValueError(
                f"The mask of {sample.about.name} has shape {sample.mask.shape}, but a "
                f"{prediction.task.name} model with {channels} channels needs {wanted}. "
                "Convert the masks, or set the wrapper's `task`."
            )
        values, void = 2 if multilabel else channels, self.void
        if void is None and values == 2 and mask.max() > 1 and self._white:
            mask = mask // self._white
        elif void is None and values <= USUAL_VOID:
            void = USUAL_VOID
        for ignored in {_TORCH_VOID, VOID if void is None else void}:
            mask = mask.masked_fill(mask == ignored, VOID)
        if mask.max() >= values or mask.min() < VOID:
            stray = int(mask.max() if mask.max() >= values else mask.min())
            raise ValueError(
                f"The mask of {sample.about.name} holds the label {stray}, but the model's labels "
                f"run from 0 to {values - 1}. Give a label map, or name it as `void` (--void)."
            )
        if self._classes and not multilabel:
            mask = mask.masked_fill(~torch.isin(mask, torch.tensor(list(self._classes))), VOID)
        return (mask if multilabel else mask[0]).to(prediction.raw_logits.device)

    def counts(self, prediction: Prediction, label: Tensor) -> Counts:
        mask = prediction.at_size(label.shape[-len(prediction.size) :]).mask[0]
        channels = prediction.raw_logits.shape[1]
        if self._classes and not set(self._classes) <= set(range(channels)):
            raise ValueError(f"`classes` must lie in 0 to {channels - 1}; got {self._classes}.")
        return Counts.of(
            mask,
            label,
            channels,
            classes=self._classes,
            count_void_predictions=self.count_void_predictions,
        )

    def described(self) -> dict[str, Any]:
        return {
            "void": self.void,
            "classes": sorted(map(int, self._classes or ())),
            "count_void_predictions": self.count_void_predictions,
        }

    @cached_property
    def _classes(self) -> Collection[int] | None:
        return self.classes or attribute_of(self.dataset, "scored_classes")

    @cached_property
    def _white(self) -> int | None:
        if isinstance(self.dataset, Iterator):
            raise ValueError(
                "The masks hold 255, which may be foreground or void, and a one-off iterator "
                "cannot be looked through to tell. Pass a list, masks of 0 and 1, or void=255."
            )
        return white_of(sample.mask for sample in samples_of(self.dataset))
