"""Cutting a large image into overlapping tiles, and blending their predictions."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

Place = tuple[int, ...]

_OVERLAP = 0.25
# Tiles start on the grid of a network's deepest stride, so that all sample the image alike.
_GRID = 32


class Tiles:
    """A tile's place is its index along each axis."""

    def __init__(self, size: Sequence[int], tile: int | Sequence[int]) -> None:
        sides = list(tile) if isinstance(tile, Sequence) else [tile] * len(size)
        if len(sides) != len(size):
            raise ValueError(
                f"tile={tile} does not fit an image of size {tuple(size)}. Give one number, or "
                "one for each axis."
            )
        self.size, self.sides = tuple(size), tuple(map(min, sides, size))
        self.starts = [_starts(*pair) for pair in zip(self.size, self.sides, strict=True)]

    def __len__(self) -> int:
        return math.prod(map(len, self.starts))

    def __iter__(self) -> Iterator[Place]:
        return itertools.product(*(range(len(starts)) for starts in self.starts))

    def cut(self, place: Place, image: Tensor) -> Tensor:
        for axis, index in enumerate(place):
            image = image.narrow(2 + axis, self.starts[axis][index], self.sides[axis])
        return image

    def mosaic(self, image: Tensor) -> Tensor:
        """One tile that stands for the whole: the middle of each quarter, at full resolution."""
        for axis, (length, side) in enumerate(zip(self.size, self.sides, strict=True)):
            first, second = side // 2, side - side // 2
            margin = (length - side) // 4
            parts = (margin, first), (length - margin - second, second)
            image = torch.cat([image.narrow(2 + axis, *part) for part in parts], 2 + axis)
        return image


class Canvas:
    """The blend of one map (1, C, *spatial) of each tile, at the resolution of those maps."""

    def __init__(self, tiles: Tiles, like: Tensor, dtype: torch.dtype | None = None) -> None:
        self._axes = []
        for length, side, starts, own in zip(
            tiles.size, tiles.sides, tiles.starts, like.shape[2:], strict=True
        ):
            total = math.ceil(length * own / side)
            offsets = [round(start * own / side) for start in starts[:-1]] + [total - own]
            self._axes.append((offsets, _weights(offsets, own).to(like.device)))
        size = [offsets[-1] + weights.shape[1] for offsets, weights in self._axes]
        self.blend = torch.zeros(
            *like.shape[:2], *size, dtype=dtype or like.dtype, device=like.device
        )

    def add(self, place: Place, values: Tensor) -> None:
        window, factors = self.blend, []
        for axis, (index, (offsets, weights)) in enumerate(zip(place, self._axes, strict=True)):
            window = window.narrow(2 + axis, offsets[index], weights.shape[1])
            factors.append(weights[index].view(-1, *[1] * (len(place) - 1 - axis)))
        window += values * functools.reduce(torch.mul, factors)


def _starts(length: int, side: int) -> list[int]:
    stride = max(1, int(side * (1 - _OVERLAP)))
    grid = _GRID if side >= 4 * _GRID else 1
    return [*range(0, length - side, stride // grid * grid), length - side]


def _weights(offsets: list[int], side: int) -> Tensor:
    """For each tile along one axis (tiles, side). They sum to one at every pixel.

    A tile's edge lacks context, so its weight falls to nearly zero there, and leaves no seam.
    """
    inward = torch.minimum(torch.arange(side), torch.arange(side).flip(0)) + 0.5
    ramp = (inward / (_OVERLAP * side)).clamp_max(1) ** 3
    covered = torch.tensor(offsets)[:, None] + torch.arange(side)
    totals = torch.zeros(offsets[-1] + side).index_add(
        0, covered.flatten(), ramp.repeat(len(offsets))
    )
    return ramp / totals[covered]
