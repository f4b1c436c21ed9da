"""Early BatchNorm layers take on the image's own statistics, as far as they are shifted.

Early statistics describe the camera and the weather. Deep ones describe the content, and
replacing them erases the very objects that are to be found.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sitta_sdk.adapters.sizes import sampled
from sitta_sdk.engine.method import Method
from sitta_sdk.engine.scene import Scene

_HALF_WEIGHT_SHIFT = 0.2
_EARLY = 0.5
# Some of the stored variance always stays, or a flat image would be amplified without bound.
_MOST = 0.85
_FEWEST_PIXELS = 16
_ENOUGH_PIXELS = 4096


class Measured(NamedTuple):
    """A layer's input on this image. `fade` falls from 1 to 0 through the early layers."""

    layer: Any
    fade: float
    mean: Tensor
    variance: Tensor
    shift: Tensor


def batch_norms(model: nn.Module) -> list[nn.Module]:
    """Layers with stored statistics, whatever their class. TorchScript takes no hooks."""
    return [
        module
        for module in model.modules()
        if isinstance(getattr(module, "running_var", None), Tensor)
        and not isinstance(module, torch.jit.ScriptModule)
    ]


@contextlib.contextmanager
def measuring(model: nn.Module, handle: Callable[[Measured], None]) -> Iterator[None]:
    """Measure each early layer just before it first runs."""
    layers = batch_norms(model)
    seen: set[nn.Module] = set()

    def measure(layer: Any, inputs: tuple[Tensor, ...]) -> None:
        fade = 1 - len(seen) / (_EARLY * len(layers))
        if layer in seen or fade <= 0 or not inputs:
            return
        seen.add(layer)
        if inputs[0].shape[2:].numel() < _FEWEST_PIXELS:
            return
        features = sampled(inputs[0].detach(), _ENOUGH_PIXELS).float()
        mean = features.mean((0, 2))
        variance = (features - mean[:, None]).square().mean((0, 2))
        shifts = _symmetric_kl(mean, variance, layer.running_mean, layer.running_var)
        median = shifts.sort().values[(len(shifts) - 1) // 2]
        handle(Measured(layer, fade, mean, variance, median))

    with contextlib.ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(measure))
        yield


def mixed_pass(scene: Scene) -> Tensor:
    """Predict while mixing the image's statistics into the stored ones, where they then stay."""
    weights = []

    def mix(measured: Measured) -> None:
        layer = measured.layer
        weight = _MOST * measured.fade * measured.shift / (measured.shift + _HALF_WEIGHT_SHIFT)
        for name, own in (("running_mean", measured.mean), ("running_var", measured.variance)):
            stored = getattr(layer, name)
            setattr(layer, name, (stored + weight * (own - stored)).to(stored.dtype))
        weights.append(weight)

    with measuring(scene.model, mix):
        logits, _ = scene.run(scene.image)
    if weights:
        most = torch.stack(weights).amax()
        scene.note("mixed up to {:.0%} of the image's statistics into early BatchNorm layers", most)
    return logits


def _symmetric_kl(mean: Tensor, variance: Tensor, mean2: Tensor, variance2: Tensor) -> Tensor:
    variance, variance2, gap = variance + 1e-5, variance2 + 1e-5, (mean - mean2).square()
    return (((variance + gap) / variance2 + (variance2 + gap) / variance) / 2 - 1).clamp_min(0)


class Statistics(Method):
    name = "stats"
    defaults = {}

    def check(self, model: nn.Module) -> None:
        if not batch_norms(model):
            raise ValueError(
                '"stats" adapts the stored statistics of BatchNorm layers, and the model has '
                'none that can be reached. Use method="auto", which works without them.'
            )

    def prepare(self, scene: Scene) -> Tensor:
        logits = mixed_pass(scene)
        scene.stop_if(not scene.notes, "the early BatchNorm layers see too few pixels to measure")
        return logits
