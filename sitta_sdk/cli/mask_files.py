"""The files that `sitta predict` writes for one image."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from sitta_sdk.evaluation.pictures import class_map, colours, painted
from sitta_sdk.files import atomic
from sitta_sdk.results import Result

Writer = Callable[[Path, PngInfo], None]

KINDS = ("masks", "overlays", "probabilities")
_TAG = "sitta-sdk"


def writers(
    result: Result, pixels: np.ndarray, name: Path, extras: Sequence[str]
) -> dict[Path, Writer]:
    """By path below the output folder. The mask that `tag_of` reads comes last."""
    classes, mask = result.raw_logits.shape[1], result.mask[0].cpu().numpy()

    def overlay(path: Path, _: PngInfo) -> None:
        picture = painted(pixels, class_map(result), colours(classes + 1))
        Image.fromarray(picture).save(path, quality=90)

    def probabilities(path: Path, _: PngInfo) -> None:
        np.save(path, result.probabilities[0].half().cpu().numpy())

    wanted = {"overlays": (f"{name}.jpg", overlay), "probabilities": (f"{name}.npy", probabilities)}
    found: dict[Path, Writer] = {Path(kind, wanted[kind][0]): wanted[kind][1] for kind in extras}
    if mask.ndim == 2 or classes == 1:
        return found | {_mask_path(name): partial(_save, mask.reshape(mask.shape[-2:]), classes)}
    labels = reversed(range(classes))
    return found | {_mask_path(name, label): partial(_save, mask[label], 1) for label in labels}


def write(out: Path, files: dict[Path, Writer], tag: dict[str, Any]) -> None:
    info = PngInfo()
    info.add_text(_TAG, json.dumps(tag))
    for name, writer in files.items():
        with atomic(out / name) as partial_file:
            writer(partial_file, info)


def tag_of(out: Path, name: Path) -> dict[str, Any]:
    """What the image's mask was made from; empty if there is none."""
    for path in (_mask_path(name), _mask_path(name, 0)):
        with contextlib.suppress(OSError, KeyError, ValueError), Image.open(out / path) as mask:
            return json.loads(mask.info[_TAG])
    return {}


def _mask_path(name: Path, label: int | None = None) -> Path:
    # The extension stays in the name, so that a.jpg and a.png do not collide.
    return Path("masks", f"{name}.png" if label is None else name / f"{label}.png")


def _save(mask: np.ndarray, classes: int, path: Path, info: PngInfo) -> None:
    image = Image.fromarray(mask.astype(np.uint8 if classes <= 256 else np.uint16))
    if classes <= 256:
        image.putpalette(colours(256).tobytes())
    image.save(path, pnginfo=info)
