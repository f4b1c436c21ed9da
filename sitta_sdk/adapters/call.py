"""The arguments of one call of a model, and where the images are among them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from sitta_sdk.adapters.containers import Route, item_at, map_tensors, tensors_in, with_item

Warp = Callable[[Tensor], Tensor]

_SHAPES = "(batch, channels, height, width), or (batch, channels, depth, height, width)"


@dataclass(frozen=True)
class Call:
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    route: Route

    @classmethod
    def of(cls, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        """Find the batch of images: `pixel_values`, or else the first tensor of image rank."""
        found = list(tensors_in((args, kwargs)))
        if not found:
            given = ", ".join(type(value).__name__ for value in (*args, *kwargs.values()))
            raise TypeError(
                f"Expected a tensor {_SHAPES}; got {given or 'nothing'}. "
                "For a file, a PIL image or an array, use `predict`."
            )
        route, images = min(
            found, key=lambda item: (item[0][-1] != "pixel_values", item[1].ndim not in (4, 5))
        )
        if images.ndim not in (4, 5):
            raise ValueError(
                f"Expected images of shape {_SHAPES}; got {tuple(images.shape)}. "
                "Give a single image its batch axis with `image[None]`."
            )
        if images.numel() == 0:
            raise ValueError(
                f"The batch of shape {tuple(images.shape)} is empty. Pass at least one image."
            )
        return cls((args, kwargs), route)

    @property
    def images(self) -> Tensor:
        return item_at(self.arguments, self.route)

    def map(self, function: Callable[[Tensor], Tensor]) -> Call:
        return replace(self, arguments=map_tensors(function, self.arguments))

    def one_image(self, index: int) -> Call:
        """The call for one image: every tensor as long as the batch is cut to that image."""
        batch = self.images.shape[:1]
        return self.map(lambda t: (t[index : index + 1] if t.shape[:1] == batch else t).detach())

    def with_images(self, images: Tensor) -> Call:
        return replace(self, arguments=with_item(self.arguments, self.route, images))

    def warped(self, warp: Warp) -> Call:
        """Move the image's pixels, and alike those of every other argument of its size."""
        size = self.images.shape[2:]

        def move(tensor: Tensor) -> Tensor:
            if tensor.shape[-len(size) :] != size:
                return tensor
            planes = tensor.reshape(1, -1, *size)
            moved = warp(planes) if tensor.is_floating_point() else _warp_labels(warp, planes)
            return moved.reshape(*tensor.shape[: -len(size)], *moved.shape[2:])

        return self.map(move)

    def run(self, model: nn.Module) -> Any:
        # Cloned, since some models normalise their input in place.
        args, kwargs = map_tensors(Tensor.clone, self.arguments)
        return model(*args, **kwargs)


def _warp_labels(warp: Warp, labels: Tensor) -> Tensor:
    """Warp integers without inventing values between them, such as classes that do not exist."""
    moved = warp(labels.float())
    values = labels.unique().float()
    nearest = torch.bucketize(moved.contiguous(), (values[1:] + values[:-1]) / 2)
    return values[nearest].to(labels.dtype)
