"""Running a model on sizes that it refuses, by padding or resizing and mapping back."""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from sitta_sdk.adapters import sizes
from sitta_sdk.adapters.call import Call
from sitta_sdk.adapters.families import sizes_to_try

Size = tuple[int, ...]

_ABOUT_SIZE = re.compile("size|shape|divisible|dimension|height|width|multiple", re.IGNORECASE)
_ABOUT_MEMORY = re.compile("can.?(no)?t allocate memory|out of memory|bad_alloc", re.IGNORECASE)
_REFUSALS = (RuntimeError, ValueError, AssertionError, IndexError, ZeroDivisionError)
_MOST_PADDING = 64


def is_out_of_memory(error: BaseException) -> bool:
    # The CPU's and MPS's allocators, and oneDNN, raise a plain RuntimeError.
    return isinstance(error, (MemoryError, torch.OutOfMemoryError)) or bool(
        _ABOUT_MEMORY.search(str(error))
    )


@dataclass(frozen=True)
class Fit:
    """An image of `size` is given to the model at the size `fed`."""

    size: Size
    fed: Size

    @property
    def pads(self) -> bool:
        margins = [fed - side for fed, side in zip(self.fed, self.size, strict=True)]
        return any(margins) and all(0 <= margin < _MOST_PADDING for margin in margins)

    def apply(self, call: Call) -> Call:
        if self.fed == self.size:
            return call
        return call.warped(
            functools.partial(sizes.pad if self.pads else sizes.resize, size=self.fed)
        )

    def undo(self, logits: Tensor) -> Tensor:
        """Logits that cover the image and nothing else."""
        return sizes.crop(sizes.resize(logits, self.fed), self.size) if self.pads else logits


class Fitter:
    """Finds by trial, and remembers for one image, the sizes that a model takes."""

    def __init__(self) -> None:
        self._fits: dict[Size, Fit] = {}

    def run(self, model: nn.Module, call: Call) -> tuple[Any, Fit]:
        size = tuple(call.images.shape[2:])
        if size in self._fits:
            return self._fits[size].apply(call).run(model), self._fits[size]
        try:
            return self._try(model, call, Fit(size, size))
        except _REFUSALS as refusal:
            if not self._may_be_about_size(refusal):
                raise
            for fed in sizes_to_try(model, size) + [fit.fed for fit in self._fits.values()]:
                try:
                    return self._try(model, call, Fit(size, fed))
                except _REFUSALS as error:
                    if not self._may_be_about_size(error):
                        raise
            raise

    def _try(self, model: nn.Module, call: Call, fit: Fit) -> tuple[Any, Fit]:
        output = fit.apply(call).run(model)
        self._fits[fit.size] = fit
        return output, fit

    def _may_be_about_size(self, error: Exception) -> bool:
        if is_out_of_memory(error):
            return False
        # Once the model has run on this image, the size is the likely cause of any refusal.
        is_unexplained = bool(self._fits) or isinstance(error, AssertionError)
        return is_unexplained or bool(_ABOUT_SIZE.search(str(error)))
