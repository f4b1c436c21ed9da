"""Resizing and padding of images and volumes (B, C, *spatial)."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F


def resize(tensor: Tensor, size: Sequence[int]) -> Tensor:
    """Linear interpolation to `size`; the tensor itself if it has that size."""
    if tuple(tensor.shape[2:]) == tuple(size):
        return tensor
    return F.interpolate(tensor, tuple(size), mode="bilinear" if len(size) == 2 else "trilinear")


def rescale(image: Tensor, size: Sequence[int]) -> Tensor:
    """As `resize`, but without aliasing where a 2D image shrinks."""
    if len(size) != 2 or (size[0] >= image.shape[2] and size[1] >= image.shape[3]):
        return resize(image, size)
    exact = image.to(torch.promote_types(image.dtype, torch.float32))
    return F.interpolate(exact, tuple(size), mode="bilinear", antialias=True).to(image.dtype)


def blurred(tensor: Tensor, size: Sequence[int]) -> Tensor:
    """Without the detail that a grid of `size` cannot hold."""
    if math.prod(size) >= tensor.shape[2:].numel():
        return tensor
    return resize(rescale(tensor, size), tensor.shape[2:])


def sampled(tensor: Tensor, pixels: int) -> Tensor:
    """A regular sample of about that many pixels at most, as (B, C, n)."""
    size = tensor.shape[2:]
    # An odd stride meets every phase of the patterns that strided layers and JPEG blocks leave.
    stride = math.ceil((size.numel() / pixels) ** (1 / len(size))) | 1
    grid = (slice(min(stride, side) // 2, None, stride) for side in size)
    return tensor[(slice(None), slice(None), *grid)].flatten(2)


def pad(tensor: Tensor, size: Sequence[int]) -> Tensor:
    """Repeat the far edges up to `size`, which assumes no normalisation."""
    missing = [wanted - side for wanted, side in zip(size, tensor.shape[2:], strict=True)]
    return F.pad(tensor, [n for amount in reversed(missing) for n in (0, amount)], "replicate")


def crop(tensor: Tensor, size: Sequence[int]) -> Tensor:
    """The inverse of `pad`."""
    return tensor[tuple(map(slice, (*tensor.shape[:2], *size)))]


def cells(size: Sequence[int], cell: int) -> tuple[int, ...]:
    """How many cells of that side cover each axis."""
    # Without negative numbers, which an exported graph would divide toward zero.
    return tuple((side + cell - 1) // cell for side in size)


def rounded_up(size: Sequence[int], multiple: int) -> tuple[int, ...]:
    return tuple(count * multiple for count in cells(size, multiple))


def scaled(size: Sequence[int], scale: float) -> tuple[int, ...]:
    """About `scale` times `size`, divisible by the same power of two (up to 32) as `size` is.

    A model that takes `size` very likely takes this too.
    """
    multiples = [min(side & -side, 32) for side in size]
    # A small image would otherwise keep its size, or change it by far more than was asked.
    multiples = [
        multiple if side >= 4 * multiple else max(1, multiple // 4)
        for side, multiple in zip(size, multiples, strict=True)
    ]
    return tuple(
        max(1, round(side * scale / multiple)) * multiple
        for side, multiple in zip(size, multiples, strict=True)
    )
