"""From pixels to a model's input."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

_LUMA = (0.299, 0.587, 0.114)


@dataclass(frozen=True)
class Preprocess:
    """Resize, multiply by `scale`, order the channels, subtract `mean` and divide by `std`.

    Args:
        size: (height, width), or the length of the short side; None keeps the photo's size.
        mean, std: one number, or one for each channel in the model's order, after scaling.
        scale: 1/255 maps pixels to 0..1; 1 leaves them at 0..255.
        channel_order: "rgb", "bgr", or "grey" for a model with one input channel.
    """

    size: int | Sequence[int] | None = None
    mean: float | Sequence[float] = 0.0
    std: float | Sequence[float] = 1.0
    scale: float = 1 / 255
    channel_order: str = "rgb"

    def __post_init__(self) -> None:
        # Plain tuples, so that settings compare equal after a trip through JSON.
        for name in ("mean", "std"):
            values = np.asarray(getattr(self, name), dtype=float).ravel()
            object.__setattr__(self, name, tuple(values.tolist()))
        object.__setattr__(self, "channel_order", self.channel_order.lower().replace("ay", "ey"))
        if self.size is not None:
            sides = np.asarray(self.size)
            if sides.shape not in ((), (2,)) or sides.dtype.kind != "i" or sides.min() < 1:
                raise ValueError(
                    f"size={self.size!r}: give (height, width) or the short side, in pixels."
                )
            object.__setattr__(self, "size", tuple(sides.tolist()) if sides.ndim else int(sides))
        if not (np.all(np.asarray(self.std) > 0) and self.scale > 0):
            raise ValueError(f"std={self.std} and scale={self.scale} must be above zero.")
        if self.channel_order not in ("rgb", "bgr", "grey"):
            raise ValueError(f'channel_order={self.channel_order!r}: use "rgb", "bgr" or "grey".')

    def __call__(self, pixels: np.ndarray | Image.Image) -> Tensor:
        """Turn uint8 pixels (H, W, channels) into a float image (channels, H, W)."""
        return self.batch(torch.from_numpy(np.atleast_3d(np.array(pixels))))[0]

    def batch(self, pixels: Tensor) -> Tensor:
        """A batch of one from a tensor of pixels (H, W, channels)."""
        return self.normalise(self.resize(pixels.permute(2, 0, 1)[None].float())).contiguous()

    def resize(self, images: Tensor) -> Tensor:
        if self.size is None:
            return images
        size = self.size
        if isinstance(size, int):
            size = [round(side * size / min(images.shape[2:])) for side in images.shape[2:]]
        return F.interpolate(images, tuple(size), mode="bilinear", antialias=True)

    def normalise(self, images: Tensor) -> Tensor:
        mean, std = (images.new_tensor(values).view(-1, 1, 1) for values in (self.mean, self.std))
        if self.channel_order != "grey" and images.shape[1] == 1:
            images = images.expand(-1, 3, -1, -1)
        if self.channel_order == "bgr":
            images = images.flip(1)
        if self.channel_order == "grey" and images.shape[1] == 3:
            images = (images * images.new_tensor(_LUMA).view(3, 1, 1)).sum(1, keepdim=True)
        if {len(mean), len(std)} - {1, images.shape[1]}:
            raise ValueError(
                f"The image has {images.shape[1]} channels, but `mean` has {len(mean)} values and "
                f"`std` {len(std)}. Give one for each channel, or convert the image."
            )
        return (images * self.scale).sub_(mean).div_(std)


def model_input(preprocess: Callable[[Any], Tensor] | None, pixels: np.ndarray) -> Tensor:
    """A batch of one from uint8 pixels (H, W, channels)."""
    if preprocess is None:
        raise ValueError(
            "Pixels need the model's preprocessing, which is never guessed. Wrap the model with "
            "TTASegmenter(model, preprocess=Preprocess(mean=..., std=...))."
        )
    if isinstance(preprocess, Preprocess):
        return preprocess(pixels)[None]
    # Other callables get a PIL image, which torchvision's transforms and NumPy both take.
    is_colour = pixels.shape[2] == 3
    image = preprocess(Image.fromarray(pixels) if is_colour else pixels)
    if not isinstance(image, Tensor) or image.ndim not in (3, 4):
        raise TypeError(
            "`preprocess` must return a tensor (channels, H, W); it returned "
            f"{tuple(image.shape) if isinstance(image, Tensor) else type(image).__name__}."
        )
    return image[None] if image.ndim == 3 else image
