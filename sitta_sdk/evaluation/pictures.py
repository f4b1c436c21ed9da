"""Drawing masks over their photo."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
from torch import Tensor

from sitta_sdk.extras import require
from sitta_sdk.files import PathLike, atomic

_PANEL_INCHES = 4.0
_OPACITY = 0.6


def draw_masks(
    pixels: np.ndarray,
    title: str,
    masks: Mapping[str, Tensor],
    class_names: Sequence[str] | None,
    path: PathLike,
) -> None:
    """Write the photo, and beside it each titled mask (H, W) over it. Class 0 stays unpainted."""
    figures, patches = (require(f"matplotlib.{name}", "plots") for name in ("figure", "patches"))
    tab20 = np.array(require("matplotlib", "plots").colormaps["tab20"].colors)
    # The strong colours first, and to the largest classes, so that a picture's few stand apart.
    palette = np.concatenate([tab20[::2], tab20[1::2]])
    arrays = {name: mask.cpu().numpy() for name, mask in masks.items()}
    classes, areas = np.unique(list(arrays.values()), return_counts=True)
    shown = [int(index) for index in classes[np.argsort(-areas)] if index]
    colours = {index: palette[rank % len(palette)] for rank, index in enumerate(shown)}

    aspect = np.clip(pixels.shape[0] / pixels.shape[1], 0.3, 1.6)
    size = (_PANEL_INCHES * (1 + len(masks)), _PANEL_INCHES * aspect + 1.1)
    figure = figures.Figure(figsize=size, layout="constrained")
    grey = np.repeat(pixels.mean(2, keepdims=True) / 255, 3, axis=2)
    panels = {title: pixels}
    for name, mask in arrays.items():
        panels[name] = painted = grey.copy()
        for index, colour in colours.items():
            painted[mask == index] += _OPACITY * (colour - painted[mask == index])
    for axes, (name, panel) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
        axes.imshow(panel)
        axes.set_title(name, parse_math=False)
        axes.set_axis_off()

    names = class_names or [str(index) for index in range(max(classes) + 1)]
    handles = [patches.Patch(color=colour, label=names[n]) for n, colour in colours.items()]
    handles.append(patches.Patch(color="0.7", label=names[0]))
    figure.legend(handles=handles, loc="outside lower center", ncols=8, frameon=False)
    with atomic(path) as partial:
        figure.savefig(partial, dpi=100)
