"""Operators that ONNX or its exporter lacks, mostly backward ones, written with those it has."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._decomp import decomposition_table
from torch.nn import functional as F

from sitta_sdk.adapters.sizes import crop

aten = torch.ops.aten
Sizes = Sequence[int]


def _convolution(
    gradient: Tensor,
    image: Tensor,
    weight: Tensor,
    bias_sizes: Any,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
    wanted: Sequence[bool],
) -> tuple[Tensor | None, ...]:
    axes, kernel = image.ndim - 2, weight.shape[2:]
    stride, padding, dilation = (_each(values, axes) for values in (stride, padding, dilation))

    def convolve(
        x: Tensor, w: Tensor, step: Sizes, gaps: Sizes, extra: Sizes | None = None
    ) -> Tensor:
        is_transposed = extra is not None
        return aten.convolution(
            x, w, None, step, padding, gaps, is_transposed, extra or [0] * axes, groups
        )

    def of_image() -> Tensor:
        if transposed:
            return crop(convolve(gradient, weight, stride, dilation), image.shape[2:]).contiguous()
        margins = [d * (k - 1) - p for k, p, d in zip(kernel, padding, dilation, strict=True)]
        if set(stride) == {1} and min(margins) >= 0:
            # onnxruntime has far faster kernels for a plain convolution.
            mirrored = weight.flip(*range(2, weight.ndim)).unflatten(0, (groups, -1))
            mirrored = mirrored.transpose(1, 2).flatten(0, 1)
            return aten.convolution(
                gradient, mirrored, None, stride, margins, dilation, False, [0] * axes, groups
            )
        rows = zip(image.shape[2:], kernel, stride, padding, dilation, strict=True)
        unreached = [(side + 2 * p - d * (k - 1) - 1) % s for side, k, s, p, d in rows]
        return convolve(gradient, weight, stride, dilation, unreached)

    def of_weight() -> Tensor:
        # Channels become the batch, and the smaller map becomes the kernel.
        large, small = (gradient, image) if transposed else (image, gradient)
        large = large.unflatten(1, (groups, -1)).transpose(0, 2).flatten(1, 2)
        swapped = crop(convolve(large, small.transpose(0, 1), dilation, stride), kernel)
        return swapped.transpose(0, 1).contiguous()

    def of_bias() -> Tensor:
        return gradient.sum((0, *range(2, gradient.ndim)))

    parts = zip((of_image, of_weight, of_bias), wanted, strict=True)
    return tuple(part() if is_wanted else None for part, is_wanted in parts)


def _transposed(gradient: Tensor, size: Sizes, along: Callable[[Tensor, int], Tensor]) -> Tensor:
    """For an operator that is linear along each axis: `along(rows, axis)` is its 1D form."""
    for axis, side in enumerate(size):
        matrix = along(torch.eye(side, dtype=gradient.dtype)[None], axis)[0]
        last = axis - len(size)
        if last == -2:
            gradient = matrix @ gradient
        else:
            gradient = (gradient.movedim(last, -1) @ matrix.T).movedim(-1, last)
    return gradient.contiguous()


def _linear(gradient: Tensor, new: Sizes, old: Sizes, corners: bool, *scales: Any) -> Tensor:
    def along(rows: Tensor, axis: int) -> Tensor:
        return aten.upsample_linear1d(rows, [new[axis]], corners, *scales[axis : axis + 1])

    return _transposed(gradient, old[2:], along)


def _nearest(gradient: Tensor, new: Sizes, old: Sizes, *scales: Any) -> Tensor:
    factors = [after / before for after, before in zip(new, old[2:], strict=True)]
    if len(new) == 2 and all(factor.is_integer() for factor in factors):
        return F.avg_pool2d(gradient, list(map(int, factors))) * math.prod(factors)

    def along(rows: Tensor, axis: int) -> Tensor:
        return aten.upsample_nearest1d(rows, [new[axis]], *scales[axis : axis + 1])

    return _transposed(gradient, old[2:], along)


def _windows(old: int, new: int) -> Tensor:
    """Adaptive average pooling along one axis, as a matrix (1, old, new)."""
    pixels, cells = torch.arange(old)[:, None], torch.arange(new)
    inside = ((pixels + 1) * new > cells * old) & (pixels * new < (cells + 1) * old)
    return (inside / inside.sum(0))[None]


def _adaptive_average(gradient: Tensor, image: Tensor) -> Tensor:
    old, new = image.shape[2:], gradient.shape[2:]
    return _transposed(gradient, old, lambda _, axis: _windows(old[axis], new[axis]))


def _adaptive_average_forward(image: Tensor, new: Sizes) -> Tensor:
    """ONNX pools only with windows of one size."""
    return _transposed(image, new, lambda _, axis: _windows(image.shape[2 + axis], new[axis]).mT)


def _average(
    gradient: Tensor,
    image: Tensor,
    kernel: Sizes,
    stride: Sizes,
    padding: Sizes,
    ceil_mode: bool,
    counts_padding: bool,
    divisor: int | None,
) -> Tensor:
    if divisor is not None:
        return NotImplemented
    windows = [_each(values, image.ndim - 2) for values in (kernel, stride or kernel, padding)]

    def along(rows: Tensor, axis: int) -> Tensor:
        size, step, margin = (values[axis] for values in windows)
        return F.avg_pool1d(rows, size, step, margin, ceil_mode, counts_padding)

    return _transposed(gradient, image.shape[2:], along)


def _maximum(gradient: Tensor, image: Tensor, *options: Any) -> Tensor:
    indices = options[-1].flatten(2)
    blank = gradient.new_zeros(*image.shape[:2], image.shape[2:].numel())
    return blank.scatter_add(2, indices, gradient.flatten(2)).view(image.shape)


def _padding(mode: str) -> Callable[..., Tensor]:
    def backward(gradient: Tensor, image: Tensor, margins: Sizes) -> Tensor:
        pairs = list(zip(margins[::2], margins[1::2], strict=True))[::-1]
        return _transposed(
            gradient, image.shape[2:], lambda rows, axis: F.pad(rows, pairs[axis], mode)
        )

    return backward


def _clamp(values: Tensor, low: Any = None, high: Any = None) -> Tensor:
    """The exporter fails on a float bound beside a whole one."""
    if {type(low), type(high)} != {int, float}:
        return NotImplemented
    return values.clamp(float(low), float(high))


def _over_all_axes(reduce: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The exporter needs the axes of a maximum spelled out."""
    return lambda values, axes=(), keepdim=False: (
        NotImplemented if axes else reduce(values.flatten(), 0).view([1] * values.ndim * keepdim)
    )


def _softmax(logits: Tensor, axis: int, _: bool) -> Tensor:
    """Along a leading axis, onnxruntime's own is several times slower."""
    if axis % logits.ndim == logits.ndim - 1:
        return NotImplemented
    powers = (logits - logits.amax(axis, keepdim=True)).exp()
    return powers / powers.sum(axis, keepdim=True)


def _sigmoid(logits: Tensor) -> Tensor:
    """onnxruntime's own rounds small probabilities to zero, so that their logarithms are lost."""
    return (1 + (-logits).exp()).reciprocal()


def _rectifier(gradient: Tensor, values: Tensor, threshold: float) -> Tensor:
    """A product, since onnxruntime's `Where` is slow."""
    return gradient * (values > threshold).to(gradient.dtype)


def with_whole_resizes(module: fx.GraphModule) -> fx.GraphModule:
    """The exporter keeps one overload of each resize whole, and turns the others into gathers."""
    for operator in (aten.upsample_bilinear2d, aten.upsample_trilinear3d, aten.upsample_nearest2d):
        for node in module.graph.find_nodes(op="call_function", target=operator.default):
            image, size, *rest = node.args
            corners = [each for each in rest if isinstance(each, bool)]
            scales = [each for each in rest if isinstance(each, float)] or None
            node.target, node.args = (
                operator.vec,
                (image, None if scales else size, *corners, scales),
            )
    module.recompile()
    return module


def _each(values: Sizes, axes: int) -> list[int]:
    return list(values) * axes if len(values) == 1 else list(values)


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    operator: function
    for operator, function in decomposition_table.items()
    if "backward" in str(operator)
} | {
    aten.clamp.default: _clamp,
    aten._softmax.default: _softmax,
    aten.sigmoid.default: _sigmoid,
    aten.threshold_backward.default: _rectifier,
    aten.amax.default: _over_all_axes(torch.amax),
    aten.amin.default: _over_all_axes(torch.amin),
    aten.convolution_backward.default: _convolution,
    aten.upsample_bilinear2d_backward.default: _linear,
    aten.upsample_trilinear3d_backward.default: _linear,
    aten.upsample_nearest2d_backward.default: _nearest,
    aten.upsample_nearest3d_backward.default: _nearest,
    aten._adaptive_avg_pool2d.default: _adaptive_average_forward,
    aten._adaptive_avg_pool2d_backward.default: _adaptive_average,
    aten.avg_pool2d_backward.default: _average,
    aten.avg_pool3d_backward.default: _average,
    aten.max_pool2d_with_indices_backward.default: _maximum,
    aten.max_pool3d_with_indices_backward.default: _maximum,
    aten.reflection_pad2d_backward.default: _padding("reflect"),
    aten.replication_pad2d_backward.default: _padding("replicate"),
}
