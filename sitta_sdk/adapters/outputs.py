"""Finding the scores in a model's output, reading them as logits, and writing them back."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from sitta_sdk.adapters import families
from sitta_sdk.adapters.activation import Activation
from sitta_sdk.adapters.containers import Route, children, item_at, tensors_in, with_item

Select: TypeAlias = "int | str | Callable[[Any], Tensor]"

# From so many classes on, the maths over them is faster in a channels-last layout.
_FEWEST_LAST_CHANNELS = 16


@dataclass(frozen=True)
class Reader:
    """`route` is where the scores stand; None if they are computed from the output."""

    scores: Callable[[Any], Tensor]
    route: Route | None
    activation: Activation = Activation.NONE

    def read(self, output: Any) -> Tensor:
        """Plain logits of at least fp32, at the model's own resolution.

        Always a new tensor, since a model may write its next output into the same one.
        """
        scores = self.scores(output)
        if type(scores) is not Tensor:
            scores = torch.Tensor.as_subclass(scores, Tensor)
        if scores.shape[1] < _FEWEST_LAST_CHANNELS or scores.stride(1) != 1:
            scores = scores.contiguous()
        return self.activation.undo(scores.to(torch.promote_types(scores.dtype, torch.float32)))

    def write(self, output: Any, logits: Tensor) -> Any:
        """A copy of `output` with `logits` in place of its scores, on their scale."""
        assert self.route is not None
        scores = self.activation.apply(logits)
        original = self.scores(output)
        if original.shape != scores.shape:
            return with_item(output, self.route, scores.to(original.dtype).contiguous())
        # Like the original, which may be of a subclass such as MONAI's.
        blank = torch.empty_like(original, memory_format=torch.contiguous_format)
        return with_item(output, self.route, blank.copy_(scores))


def find_scores(model: nn.Module, output: Any, image: Tensor, select: Select | None) -> Reader:
    """Locate the score map of `image` in `output`, or say why there is none."""
    if callable(select):
        scores = select(output)
        route = next((route for route, tensor in tensors_in(output) if tensor is scores), None)
        reader = Reader(select, route)
    elif select is None and families.has_queries(output):
        reader = Reader(families.query_reader(output, image), None)
    else:
        found = _guess(model, output, image) if select is None else _follow(output, select)
        reader = Reader(lambda output: item_at(output, found), found)
    fault = _fault(reader.scores(output), image)
    if fault:
        raise ValueError(f"The model's output is not a segmentation: {fault}.")
    return reader


def _follow(output: Any, select: int | str) -> Route:
    keys = list(children(output))
    names = getattr(output, "_fields", keys)
    if select in names:
        return (keys[names.index(select)],)
    if isinstance(select, int) and -len(keys) <= select < len(keys):
        return (keys[select],)
    raise ValueError(
        f"select={select!r} is not in the model's output, which is {_described(output)}. "
        "Name one of its items, or leave `select` out for a plain tensor."
    )


def _guess(model: nn.Module, output: Any, image: Tensor) -> Route:
    if isinstance(output, Tensor):
        return ()
    candidates = [route for route, tensor in tensors_in(output) if not _fault(tensor, image)]
    if not candidates:
        raise ValueError(
            f"The model's output is not a segmentation: it is {_described(output)}, with no "
            "scores (batch, classes, *spatial). Pass `select=` a function that returns them."
        )
    route = candidates[0] if len(candidates) == 1 else families.main_scores(model, candidates)
    if route is None:
        raise ValueError(
            f"The model's output is ambiguous: it is {_described(output)}, with several score "
            "maps. Say which is the prediction with `select=`: an index, a key or a function."
        )
    return route


def _fault(scores: Any, image: Tensor) -> str | None:
    if not isinstance(scores, Tensor):
        return f"the selected item is {_described(scores)}; make `select` give one tensor"
    shape, size = tuple(scores.shape), tuple(image.shape[2:])
    if not scores.is_floating_point():
        return f"it is {scores.dtype}; wrap the model before its argmax or threshold"
    if shape[1:] == size:
        return f"{shape} has no class axis; if it is one class, pass select=lambda x: x[:, None]"
    if scores.ndim != image.ndim or shape[0] != 1 or (max(shape[2:]) == 1 and min(size) > 32):
        return (
            f"one image of size {size} gave {shape}, not (1, classes, *spatial); wrap a "
            "segmenter, or pass `select=` a function that returns its scores"
        )
    if shape[1:-1] == size != shape[2:]:
        return f"{shape} has its classes last; pass select=lambda x: x.movedim(-1, 1)"
    return None


def _described(output: Any) -> str:
    if isinstance(output, Tensor):
        return f"a tensor {tuple(output.shape)}"
    items = ", ".join(f"{key!r}: {_described(item)}" for key, item in children(output).items())
    return f"a {type(output).__name__}" + (f" of {{{items}}}" if items else "")
