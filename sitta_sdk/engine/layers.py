"""Stand-ins in the private copy for layers whose channels-last gradients torch computes slowly."""

from __future__ import annotations

import itertools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sitta_sdk.adapters.families import spreads_a_pooled_map
from sitta_sdk.engine.replica import Replica

# With fewer of either, a product for each tap is slower than torch's own kernel.
_FEWEST_CHANNELS, _FEWEST_PRODUCTS = 16, 2**25


def speed_up_gradients(replica: Replica) -> None:
    """Subclasses are left alone, since they may compute something else."""
    for layer in replica.layers((nn.AdaptiveAvgPool2d, nn.Conv2d, nn.Sequential)):
        if type(layer) is nn.AdaptiveAvgPool2d and layer.output_size in (1, (1, 1)):
            layer.__class__ = _GlobalPool
        elif type(layer) is nn.Conv2d and _suits_products(layer):
            layer.__class__ = _Convolution
        elif spreads_a_pooled_map(layer):
            layer.register_forward_hook(_channels_last)


def _channels_last(layer: nn.Module, inputs: Any, output: Tensor) -> Tensor:
    """A 1×1 map has no layout, and what is joined with its enlargement turns channels-first."""
    return output.contiguous(memory_format=torch.channels_last)


class _GlobalPool(nn.AdaptiveAvgPool2d):
    """torch's own gradient is channels-first, which slows every sum that it then enters."""

    def forward(self, input: Tensor) -> Tensor:
        if input.ndim != 4 or input.stride(1) != 1:
            return super().forward(input)
        return input.movedim(1, -1).mean((1, 2), keepdim=True).movedim(-1, 1)


def _suits_products(layer: nn.Conv2d) -> bool:
    is_plain = layer.groups == 1 and layer.padding_mode == "zeros"
    is_wide = min(layer.in_channels, layer.out_channels) >= _FEWEST_CHANNELS
    # Not "same", nor the plain numbers that code sets when it dilates a backbone.
    geometry = layer.stride, layer.padding, layer.dilation
    return is_plain and is_wide and all(type(each) is tuple and len(each) == 2 for each in geometry)


class _Convolution(nn.Conv2d):
    """On a CPU in fp32, oneDNN's weight gradient takes about twice as long as matrix products."""

    def forward(self, input: Tensor) -> Tensor:
        is_cpu_fp32 = input.is_cpu and not torch.is_autocast_enabled("cpu")
        is_large = input.ndim == 4 and input.numel() * self.out_channels >= _FEWEST_PRODUCTS
        if not (self.weight.requires_grad and is_cpu_fp32 and is_large):
            return super().forward(input)
        geometry = self.stride, self.padding, self.dilation
        return _ConvolutionFunction.apply(input, self.weight, self.bias, geometry)


class _ConvolutionFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, image: Tensor, weight: Tensor, bias: Tensor | None, geometry: Any) -> Any:
        ctx.save_for_backward(image, weight)
        ctx.geometry = geometry
        return F.conv2d(image, weight, bias, *geometry)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        (image, weight), (for_image, _, for_bias, _) = ctx.saved_tensors, ctx.needs_input_grad
        of_image = None
        if for_image:
            of_image, *_ = torch.ops.aten.convolution_backward(
                gradient, image, weight, None, *ctx.geometry, False, [0], 1, [True, False, False]
            )
        of_weight = _kernel_gradient(gradient, image, weight.shape[2:], ctx.geometry)
        return of_image, of_weight, gradient.sum((0, 2, 3)) if for_bias else None, None


def _kernel_gradient(gradient: Tensor, image: Tensor, kernel: torch.Size, geometry: Any) -> Tensor:
    """One product for each tap of the kernel, over the pixels where it is not on padding."""
    axes = zip(kernel, gradient.shape[2:], image.shape[2:], *geometry, strict=True)
    gradient, image = gradient.movedim(1, -1), image.movedim(1, -1)
    taps = [
        _over_pixels(gradient[:, rows, columns], image[:, read_rows, read_columns])
        for (rows, read_rows), (columns, read_columns) in itertools.product(
            *(_overlaps(*axis) for axis in axes)
        )
    ]
    return torch.stack(taps, dim=1).unflatten(1, kernel).movedim(-1, 1)


def _over_pixels(first: Tensor, second: Tensor) -> Tensor:
    """The sum of the outer products of two maps (B, H, W, channels), as (channels, channels)."""
    width, outputs, inputs = first.shape[2], first.shape[3], second.shape[3]
    # Row by row needs no copy of the pixels, but leaves a partial sum for each row.
    if outputs * inputs < width * (outputs + inputs):
        return (first.mT @ second).sum((0, 1))
    return first.flatten(0, 2).T @ second.flatten(0, 2)


def _overlaps(
    taps: int, outputs: int, inputs: int, stride: int, padding: int, dilation: int
) -> list[tuple[slice, slice]]:
    """Along one axis and for each tap: the outputs that it feeds, and the inputs that it reads."""
    overlaps = []
    for tap in range(taps):
        read = range(tap * dilation - padding, inputs, stride)[:outputs]
        padded = len(range(read.start, 0, stride))
        inside = read[padded:]
        fed = slice(padded, padded + len(inside))
        overlaps.append((fed, slice(inside.start, inside.stop, stride) if inside else slice(0)))
    return overlaps
