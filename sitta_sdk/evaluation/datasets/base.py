"""What a dataset may tell about its items, beyond the pairs that every dataset yields."""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import ConcatDataset, Dataset, Subset


@dataclass(frozen=True)
class About:
    """`name` is for messages and records. Copies of one photo share a `group`."""

    name: str
    group: int
    corruption: str | None = None
    severity: int = 0


class LabelledImages(Dataset[tuple[Any, Any]]):
    """Pairs of uint8 pixels (H, W, 3) and an int64 mask (H, W) in which void is -1."""

    def __len__(self) -> int:
        raise NotImplementedError

    def about(self, index: int) -> About:
        raise NotImplementedError


def about(dataset: Any, index: int) -> About:
    if isinstance(dataset, Subset):
        return about(dataset.dataset, int(dataset.indices[index]))
    if isinstance(dataset, ConcatDataset):
        part = bisect.bisect_right(dataset.cumulative_sizes, index)
        inner = about(dataset.datasets[part], index - [0, *dataset.cumulative_sizes][part])
        return replace(inner, group=inner.group * len(dataset.datasets) + part)
    if isinstance(dataset, LabelledImages):
        return dataset.about(index)
    return About(f"item {index} of the dataset", index)


def attribute_of(dataset: Any, name: str) -> Sequence[Any] | None:
    """`class_names` or `scored_classes`, from the dataset or the one that it wraps."""
    if isinstance(dataset, ConcatDataset):
        return attribute_of(dataset.datasets[0], name)
    if not hasattr(dataset, name) and hasattr(dataset, "dataset"):
        return attribute_of(dataset.dataset, name)
    return getattr(dataset, name, None)


def is_built_in(dataset: Any) -> bool:
    """Whether all of it is this package's, and so may be read from another thread."""
    if isinstance(dataset, ConcatDataset):
        return all(map(is_built_in, dataset.datasets))
    is_known = type(dataset) is Subset or type(dataset).__module__.startswith("sitta_sdk.")
    return is_known and (not hasattr(dataset, "dataset") or is_built_in(dataset.dataset))


def is_model_input(image: Any) -> bool:
    if isinstance(image, np.ndarray):
        return image.dtype.kind == "f"
    return isinstance(image, Tensor) and image.is_floating_point()
