"""Drawing predictions over their photo."""

from __future__ import annotations

import colorsys
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from sitta_sdk.evaluation.metrics import VOID
from sitta_sdk.evaluation.samples import Sample, Scorer
from sitta_sdk.extras import require
from sitta_sdk.files import PathLike, atomic
from sitta_sdk.images import Photo, read_pixels
from sitta_sdk.results import Prediction, Result, Step

_PANEL_INCHES = 3.0
_OPACITY = 0.6
_MOST_STEPS, _MOST_LEGEND = 6, 24
_GOLDEN_RATIO = 0.618034
_VERDICTS = {"changed": (255, 200, 0), "improved": (255, 255, 255), "worsened": (255, 150, 0)}


def draw(
    result: Result,
    photo: Photo,
    path: PathLike,
    *,
    label: Any = None,
    steps: Sequence[Step] = (),
    class_names: Sequence[str] | None = None,
    index: int = 0,
) -> None:
    """Write a picture of the photo, the masks before and after, and the pixels that changed.

    Args:
        result: of `predict` or `adapt`, on 2D images.
        photo: a path, PIL image or uint8 array (H, W, channels).
        path: the file to write, such as a PNG or a PDF.
        label: the true mask, as `evaluate` takes it. Changes are then improved or worsened.
        steps: what `on_step` was handed, for a column each. At most six are drawn.
        class_names: for the legend.
        index: the image's place in the batch.
    """
    if len(result.size) != 2:
        raise ValueError("Only the result of a 2D image can be drawn, not that of a volume.")
    pixels = read_pixels(photo)
    size = pixels.shape[:2]
    own = [step for step in steps if step.index == index][:-1]
    own = own[:: -(-len(own) // _MOST_STEPS) or 1]
    masks = {"Before": class_map(result.source.at_size(size), index)}
    masks |= {f"Step {step.step}": class_map(step.at_size(size)) for step in own}
    masks["After"] = class_map(result.at_size(size), index)
    truth = None if label is None else _true_map(result, pixels, label)

    # The first colours lie furthest apart, so they go to the largest classes.
    classes, areas = np.unique(
        [*masks.values(), *[truth] * (truth is not None)], return_counts=True
    )
    shown = [int(each) for each in classes[np.argsort(-areas)] if each > 0]
    palette = np.zeros((max(classes) + 1, 3), np.uint8)
    palette[shown] = colours(len(shown) + 1)[1:]
    top = {"Photo": pixels} | {name: painted(pixels, mask, palette) for name, mask in masks.items()}
    before, *later = masks.values()
    changes = [_changes(pixels, before, mask, truth) for mask in later]
    rows = [list(top.items()) + changes]
    if truth is not None or own:
        first = ("Label", painted(pixels, truth, palette)) if truth is not None else None
        rows = [list(top.items()), [first, None, *changes]]  # type: ignore[list-item]

    offset = int(result.task.name == "multilabel")
    names = class_names or [str(each) for each in range(len(palette))]
    legend = [(names[each - offset], palette[each]) for each in shown[:_MOST_LEGEND]]
    verdicts = ["changed"] if truth is None else ["improved", "worsened"]
    _save(rows, legend + [(name, np.array(_VERDICTS[name])) for name in verdicts], path)


def class_map(prediction: Prediction, index: int = 0) -> np.ndarray:
    """One number a pixel (H, W): its class; for multilabel, 1 + its last label, or else 0."""
    return _flattened(prediction.mask[index]).cpu().numpy()


def colours(count: int) -> np.ndarray:
    """(count, 3) uint8: black, and then hues that each lie far from the last few."""
    shades = [
        (n * _GOLDEN_RATIO % 1, (0.9, 0.55)[n // 5 % 2], (1, 0.7)[n // 10 % 2])
        for n in range(count - 1)
    ]
    return (255 * np.array([(0, 0, 0), *(colorsys.hsv_to_rgb(*each) for each in shades)])).astype(
        np.uint8
    )


def painted(pixels: np.ndarray, mask: np.ndarray, palette: np.ndarray) -> np.ndarray:
    """The photo in grey, with the mask's colours over it. Class 0 and void stay unpainted."""
    picture = np.repeat(pixels.mean(2, np.float32, keepdims=True).astype(np.uint8), 3, axis=2)
    where = mask > 0
    picture[where] = (
        np.float32(1 - _OPACITY) * picture[where] + np.float32(_OPACITY) * palette[mask[where]]
    )
    return picture


def _flattened(mask: torch.Tensor) -> torch.Tensor:
    if mask.ndim == 2:
        return mask
    numbers = torch.arange(1, len(mask) + 1, device=mask.device)[:, None, None]
    return (mask * numbers).amax(0).clamp_min(VOID)


def _true_map(result: Result, pixels: np.ndarray, label: Any) -> np.ndarray:
    pairs = [(pixels, label)]
    truth = _flattened(Scorer(pairs).label(Sample.of(pairs, 0, pairs[0]), result)).cpu().numpy()
    if truth.shape != pixels.shape[:2]:
        raise ValueError(
            f"The label is {truth.shape}, but the photo {pixels.shape[:2]}. Resize one."
        )
    return truth


def _changes(
    pixels: np.ndarray, before: np.ndarray, after: np.ndarray, truth: np.ndarray | None
) -> tuple[str, np.ndarray]:
    changed = before != after
    kinds = {"changed": changed}
    if truth is not None:
        kinds = {"improved": changed & (after == truth), "worsened": changed & (before == truth)}
    picture = painted(pixels, np.zeros_like(before), colours(1)) // 2
    for name, where in kinds.items():
        picture[where] = _VERDICTS[name]
    return ", ".join(f"{where.mean():.1%} {name}" for name, where in kinds.items()), picture


def _save(rows: list[list[Any]], legend: list[tuple[str, np.ndarray]], path: PathLike) -> None:
    figures, patches = (require(f"matplotlib.{name}", "plots") for name in ("figure", "patches"))
    height, width = rows[0][0][1].shape[:2]
    columns = 2 * len(rows[0])
    row_inches = _PANEL_INCHES * np.clip(height / width, 0.3, 1.6) + 0.3
    inches = (
        _PANEL_INCHES * len(rows[0]),
        row_inches * len(rows) + 0.3 * (1 + len(legend) // columns),
    )
    figure = figures.Figure(figsize=inches, layout="constrained")
    grid = figure.subplots(len(rows), len(rows[0]), squeeze=False)
    for axes, panel in zip(grid.flat, (panel for row in rows for panel in row), strict=True):
        axes.set_axis_off()
        if panel:
            axes.imshow(panel[1], cmap="gray", vmin=0, vmax=255)
            axes.set_title(panel[0], fontsize=11)
    handles = [patches.Patch(facecolor=colour / 255, edgecolor="0.3") for _, colour in legend]
    names = [name for name, _ in legend]
    box = figure.legend(handles, names, loc="outside lower center", ncols=columns, frameon=False)
    for text in box.get_texts():
        text.set_parse_math(False)
    with atomic(path) as partial:
        figure.savefig(partial, dpi=100)
