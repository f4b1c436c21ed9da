"""Measuring an image's statistics at BatchNorm layers, and mixing them into the stored ones.

Early statistics describe the camera and the weather. Deep ones describe the content, and
replacing them erases the very objects that are to be found.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sitta_sdk.adapters.families import main_layers
from sitta_sdk.adapters.sizes import sampled

Statistics = dict[nn.Module, tuple[Tensor, Tensor]]

EARLY = 0.5
_HALF_WEIGHT_SHIFT = 0.2
# Some of the stored variance always stays, or a flat image would be amplified without bound.
_MOST = 0.85
_FEWEST_PIXELS = 16
_ENOUGH_PIXELS = 4096
_ENOUGH_VALUES = 2**19


class Measured(NamedTuple):
    """A layer's input on this image.

    Attributes:
        depth: the share of the layers that ran before it.
        shift: the median over channels of the symmetric KL divergence from the stored statistics.
    """

    layer: Any
    depth: float
    mean: Tensor
    variance: Tensor
    shift: Tensor


def batch_norms(model: nn.Module) -> list[Any]:
    """Layers with stored statistics, whatever their class. TorchScript takes no hooks."""
    return [
        module
        for module in main_layers(model)
        if not isinstance(module, torch.jit.ScriptModule)
        and module._buffers.get("running_var") is not None
    ]


def statistics_of(layers: list[Any]) -> Statistics:
    return {layer: (layer.running_mean, layer.running_var) for layer in layers}


def restore(statistics: Statistics) -> None:
    for layer, (mean, variance) in statistics.items():
        layer._buffers.update(running_mean=mean, running_var=variance)


@contextlib.contextmanager
def measuring(
    layers: list[Any], handle: Callable[[Measured], object], deepest: float = EARLY
) -> Iterator[None]:
    """Measure each layer down to that depth, just before it first runs."""
    seen: set[nn.Module] = set()

    def measure(layer: Any, inputs: tuple[Tensor, ...]) -> None:
        depth = len(seen) / len(layers)
        if layer in seen or depth >= deepest or not inputs:
            return
        seen.add(layer)
        if inputs[0].shape[2:].numel() < _FEWEST_PIXELS:
            return
        pixels = min(_ENOUGH_PIXELS, _ENOUGH_VALUES // inputs[0].shape[1])
        features = sampled(inputs[0].detach(), pixels).float()
        mean = features.mean((0, 2))
        variance = (features - mean[:, None]).square().mean((0, 2))
        shifts = _symmetric_kl(mean, variance, layer.running_mean, layer.running_var)
        median = shifts.sort().values[(len(shifts) - 1) // 2]
        handle(Measured(layer, depth, mean, variance, median))

    with contextlib.ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(measure))
        yield


def mix(measured: Measured, early: Tensor | float, deep: Tensor | float) -> None:
    """Move a layer's statistics toward the image's, the more the further they are apart.

    `early`, from 0 to 1, scales a weight that fades to nothing through the early layers. `deep`
    is the least weight for the mean alone, which tells less of the content than the variance.
    """
    layer, trust = measured.layer, measured.shift / (measured.shift + _HALF_WEIGHT_SHIFT)
    weight = trust * (early * _MOST * max(0.0, 1 - measured.depth / EARLY))
    mean_weight = torch.maximum(weight, trust * deep)
    mean, variance = layer.running_mean, layer.running_var
    layer._buffers.update(
        running_mean=(mean + mean_weight * (measured.mean - mean)).to(mean.dtype),
        running_var=(variance + weight * (measured.variance - variance)).to(variance.dtype),
    )


def _symmetric_kl(mean: Tensor, variance: Tensor, mean2: Tensor, variance2: Tensor) -> Tensor:
    variance, variance2, gap = variance + 1e-5, variance2 + 1e-5, (mean - mean2).square()
    return (((variance + gap) / variance2 + (variance2 + gap) / variance) / 2 - 1).clamp_min(0)
