"""Random changes of an image (1, channels, *spatial) that keep its labels.

They assume no normalisation and no channel count, and are tensor operations throughout.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

_LEVELS = 256


def zoomed(image: Tensor, area: Tensor, position: Tensor) -> Tensor:
    """A crop of that share of the area, resized to the whole; `position` is 0..1 along x, y, z."""
    axes = image.ndim - 2
    side = area ** (1 / axes)
    offset = (2 * position - 1) * (1 - side)
    theta = torch.cat([side.expand(axes).diag(), offset[:, None]], dim=1)
    grid = F.affine_grid(theta[None], list(image.shape), align_corners=False)
    moved = F.grid_sample(image.to(grid), grid, padding_mode="border", align_corners=False)
    return moved.to(image.dtype)


def jittered(image: Tensor, choice: Tensor, strength: Tensor) -> Tensor:
    """One of brightness, sharpness, autocontrast and equalise; both numbers are 0..1."""
    low, high = image.amin(), image.amax()
    unit = (image - low) / (high - low).clamp_min(1e-12)
    factor = 0.75 + 0.5 * strength
    blurred = _blurred(unit)
    changes = [
        unit * factor,
        blurred + factor * (unit - blurred),
        _stretched(unit),
        _equalised(unit),
    ]
    chosen = torch.stack(changes).index_select(0, (choice * len(changes)).long().view(1))[0]
    return low + chosen.clamp(0, 1) * (high - low)


def _blurred(unit: Tensor) -> Tensor:
    axes = unit.ndim - 2
    pool = F.avg_pool2d if axes == 2 else F.avg_pool3d
    return pool(F.pad(unit, [1, 1] * axes, "replicate"), 3, stride=1)


def _stretched(unit: Tensor) -> Tensor:
    values = unit.flatten(2)
    low, high = values.amin(2, keepdim=True), values.amax(2, keepdim=True)
    stretched = (values - low) / (high - low).clamp_min(1e-12)
    return torch.where(high > low, stretched, values).view(unit.shape)


def _equalised(unit: Tensor) -> Tensor:
    values = unit.flatten(2)
    levels = (values * (_LEVELS - 1)).round().long()
    counts = values.new_zeros(*values.shape[:2], _LEVELS)
    counts = counts.scatter_add(2, levels, torch.ones_like(values))
    return (counts.cumsum(2) / values.shape[2]).gather(2, levels).view(unit.shape)
