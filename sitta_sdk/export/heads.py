"""The refiner and the estimator as ONNX files."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from sitta_sdk.adapters.sizes import resize
from sitta_sdk.engine.replica import snapshot
from sitta_sdk.export.graphs import translated, write_checked
from sitta_sdk.files import PathLike
from sitta_sdk.heads.base import Head

_TOLERANCE = 1e-3


def export_head(head: Head, path: PathLike) -> None:
    own = snapshot(head).to("cpu", torch.float32)
    # No side is a multiple of a stride, so that the trace holds every resize and padding.
    traced = _probabilities(2, head.classes or 19, (275, 301))
    own.forward(traced[:1, :, :40, :40])
    axes = {0: "batch", 2: "height", 3: "width"} | ({} if head.classes else {1: "classes"})
    name = "logits" if head.kind == "refiner" else "iou"
    model = translated(
        own.get_submodule("network"),
        [traced],
        input_names=["probabilities"],
        output_names=[name],
        dynamic_shapes=[axes],
    )
    # The exporter leaves the output's sides as long formulas.
    for side, given in zip(
        model.graph.output[0].type.tensor_type.shape.dim,
        model.graph.input[0].type.tensor_type.shape.dim,
        strict=False,
    ):
        side.CopyFrom(given)

    def check(session: Any) -> None:
        for batch, classes, size in ((1, 5, (96, 128)), (3, 1, (45, 70))):
            given = _probabilities(batch, head.classes or classes, size)
            (output,) = session.run(None, {"probabilities": given.numpy()})
            gap = float((torch.from_numpy(output) - own.forward(given)).abs().max())
            if not gap <= _TOLERANCE:
                raise ValueError(
                    f"onnxruntime's {name} differ from PyTorch's by {gap:.2g}, so no file was "
                    "written. Upgrade torch, onnxscript and onnxruntime."
                )

    write_checked(model, path, check)


def _probabilities(batch: int, classes: int, size: tuple[int, int]) -> Tensor:
    coarse = torch.randn(batch, classes, 5, 6, generator=torch.Generator().manual_seed(0))
    logits = 4 * resize(coarse, size)
    return logits.sigmoid() if classes == 1 else logits.softmax(1)
