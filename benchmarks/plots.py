"""The paper's figures, from an experiment's results."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from findings import paper_gains
from matplotlib.figure import Figure
from torch import Tensor

from sitta_sdk import Scene, TTASegmenter
from sitta_sdk.evaluation.metrics import error_reduction
from sitta_sdk.methods.augco import AugmentationConsistency
from sitta_sdk.training.degrade import attacked

Result = Mapping[str, Any]


def draw_all(result: Result, segmenter: TTASegmenter, photo: np.ndarray, folder: Path) -> None:
    """Each file is named after the paper's figures of that kind: GTA5's, then COCO's."""
    figures = {
        "03-07-error-reduction": _by_condition(result, lambda both: both[0], "error reduction, %"),
        "04-08-gain-by-image": _by_image(result),
        "05-09-own-settings": _by_condition(
            result, lambda both: both[1] - both[0], "more error reduction with its own settings"
        ),
        "10-oracle": _oracle(result),
        "11-augco-views": _augco_views(segmenter, photo),
        "12-attack": _attack(segmenter, photo),
        "14-15-steps": _curves(result),
    }
    if result["tests"]:
        figures |= {"06-test-sets": _tests(result), "13-by-class": _by_class(result)}
    folder.mkdir(parents=True, exist_ok=True)
    for name, figure in figures.items():
        figure.savefig(folder / f"figure-{name}.png", dpi=90)


def _grid(rows: int, columns: int, width: float, height: float) -> tuple[Figure, np.ndarray]:
    figure = Figure(figsize=(width * columns, height * rows), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False)


def _bars(axes: Any, groups: Sequence[str], series: Mapping[str, Sequence[float]]) -> None:
    width = 0.8 / len(series)
    for offset, (name, values) in enumerate(series.items()):
        positions = np.arange(len(groups)) + (offset + 0.5) * width - 0.4
        axes.bar(positions, np.array(values, float), width, label=name)
    axes.set_xticks(range(len(groups)), groups, rotation=30, ha="right")
    axes.axhline(0, color="black", linewidth=0.6)


def _by_condition(result: Result, value: Any, label: str) -> Figure:
    by_severity: dict[str, dict[str, Any]] = {}
    for condition, row in result["conditions"].items():
        corruption, severity = condition.split()
        by_severity.setdefault(severity.replace("0", "1"), {})[corruption] = row
    figure, axes = _grid(len(by_severity), 1, 10, 2.8)
    methods = [name for name in result["per_image"]["adapted"] if name != "none"]
    for (panel,), (severity, rows) in zip(axes, sorted(by_severity.items()), strict=True):
        _bars(panel, list(rows), {m: [value(row[m]) for row in rows.values()] for m in methods})
        panel.set_title(f"severity {severity}")
    figure.supylabel(label)
    figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside right upper")
    return figure


def _by_image(result: Result) -> Figure:
    gains = {name: row for name, row in paper_gains(result).items() if name != "oracle"}
    figure, axes = _grid(2, len(gains), 2.6, 2.6)
    for panels, key, label in zip(axes, ("source", "entropy"), ("mIoU", "entropy"), strict=True):
        before = np.array(result["per_image"][key], float)
        for panel, (name, gain) in zip(panels, gains.items(), strict=True):
            known = np.isfinite(before + gain)
            fit = np.linalg.lstsq(np.vander(before[known], 2), gain[known])[0]
            panel.scatter(before, gain, s=8)
            panel.plot(np.sort(before), np.polyval(fit, np.sort(before)), color="goldenrod")
            panel.set(title=name, xlabel=f"{label} before")
    figure.supylabel("gain in the image's mIoU")
    return figure


def _oracle(result: Result) -> Figure:
    gains = {name: np.nanmean(row) for name, row in paper_gains(result).items()}
    figure, ((panel,),) = _grid(1, 1, 6, 3.2)
    panel.bar_label(panel.bar(list(gains), list(gains.values())), fmt="%+.1f")
    panel.set_ylabel("gain in mIoU per image")
    return figure


def _tests(result: Result) -> Figure:
    tests = [test["metrics"] for test in result["tests"].values()]
    reductions = {
        method: [error_reduction(t["none"]["miou_image"], t[method]["miou_image"]) for t in tests]
        for method in list(tests[0])[1:]
    }
    figure, ((panel,),) = _grid(1, 1, 8, 3.5)
    _bars(panel, list(result["tests"]), reductions)
    panel.set_ylabel("error reduction, %")
    figure.legend(loc="outside right upper")
    return figure


def _by_class(result: Result) -> Figure:
    figure, axes = _grid(len(result["tests"]), 1, 12, 3)
    for (panel,), (name, test) in zip(axes, result["tests"].items(), strict=True):
        ious = {
            method: metrics["image_iou_by_class"] for method, metrics in test["metrics"].items()
        }
        _bars(panel, test["class_names"], ious)
        panel.set(title=name, ylabel="mean IoU over images")
    figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside right upper")
    return figure


def _curves(result: Result) -> Figure:
    figure, axes = _grid(-(-len(result["curves"]) // 6), 6, 2.7, 2.4)
    for panel, (setup, by_rate) in zip(axes.flat, result["curves"].items(), strict=False):
        for rate, scores in by_rate.items():
            panel.plot([result["source"]["miou_image"], *scores], label=rate)
        panel.set(title=setup, xlabel="steps")
        panel.ticklabel_format(useOffset=False)
        panel.legend(fontsize=7)
    for unused in axes.flat[len(result["curves"]) :]:
        unused.set_axis_off()
    figure.supylabel("mIoU per image")
    return figure


@dataclass
class _RecordedViews(AugmentationConsistency):
    seen: list[Tensor] = field(default_factory=list)

    def views(self, scene: Scene, logits: Tensor) -> Any:
        first, second, *masks = found = super().views(scene, logits)
        self.seen[:] = scene.task.decisions(first), scene.task.decisions(second), *masks
        return found


def _augco_views(segmenter: TTASegmenter, photo: np.ndarray) -> Figure:
    method = _RecordedViews()
    segmenter.with_options(method=method, steps=1).predict(photo)
    first, second, consistent, confident = (each[0, 0] for each in method.seen)
    masks = {"view 1": first, "view 2": second, "consistent": consistent, "confident": confident}
    return _masks(photo, masks | {"reliable": consistent | confident})


def _attack(segmenter: TTASegmenter, photo: np.ndarray) -> Figure:
    clean = segmenter.with_options(method="none").predict(photo)
    steps = [clean.logits, *attacked(segmenter, photo, 5)]
    return _masks(photo, {f"step {n}": clean.task.decisions(z)[0, 0] for n, z in enumerate(steps)})


def _masks(photo: np.ndarray, masks: Mapping[str, Tensor]) -> Figure:
    figure, (panels,) = _grid(1, 1 + len(masks), 2.4, 2.6)
    panels[0].imshow(photo)
    for panel, (name, mask) in zip(panels[1:], masks.items(), strict=True):
        values = mask.cpu().numpy()
        colours, top = ("viridis", 1) if values.dtype == bool else ("tab20", 20)
        panel.imshow(values, cmap=colours, vmin=0, vmax=top, interpolation="nearest")
        panel.set_title(name)
    for panel in panels:
        panel.set_axis_off()
    return figure
