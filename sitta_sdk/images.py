"""Photos as pixels: one reading for files, PIL images and arrays."""

from __future__ import annotations

import os
from typing import TypeAlias

import numpy as np
import torch
from PIL import Image, ImageOps

Photo: TypeAlias = "str | os.PathLike[str] | Image.Image | np.ndarray | torch.Tensor"


def read_pixels(photo: Photo, *, upright: bool = True) -> np.ndarray:
    """The photo as a uint8 array (H, W, channels); files and PIL images come as RGB.

    Arrays are (H, W) or (H, W, channels), and tensors (H, W) or (channels, H, W).
    `upright` applies the EXIF orientation.
    """
    if isinstance(photo, (str, os.PathLike)):
        with Image.open(photo) as opened:
            return read_pixels(opened, upright=upright)
    if isinstance(photo, Image.Image):
        image = ImageOps.exif_transpose(photo) if upright else photo
        if image.mode.startswith("I;16"):
            # Pillow's own conversion clips at 255, which would turn the image white.
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        elif image.mode in ("I", "F"):
            raise ValueError(
                "The image has 32-bit pixels, whose range is unknown. Scale it to uint8, or "
                "pass a float tensor that is ready for the model to `adapt`."
            )
        return np.array(image.convert("RGB"))
    if not isinstance(photo, (np.ndarray, torch.Tensor)):
        raise TypeError(
            f"A photo is a path, a PIL image or a uint8 array, not {type(photo).__name__}."
        )
    if photo.dtype not in (np.uint8, torch.uint8) or photo.ndim not in (2, 3) or 0 in photo.shape:
        raise ValueError(
            f"A photo is a uint8 array (H, W, channels) or (H, W); got {photo.dtype} of shape "
            f"{tuple(photo.shape)}. Pass a float batch that is ready for the model to `adapt`."
        )
    if isinstance(photo, torch.Tensor):
        photo = (photo.permute(1, 2, 0) if photo.ndim == 3 else photo).cpu().numpy()
    return np.atleast_3d(photo)
