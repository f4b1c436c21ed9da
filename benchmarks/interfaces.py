"""Time what users call, on the trained CamVid model: python benchmarks/interfaces.py [PART ...]"""

from __future__ import annotations

import argparse
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import results
import source_models
import splits
import timing
import torch
from PIL import Image
from torch import Tensor, nn

from sitta_sdk import (
    IoUEstimator,
    MaskRefiner,
    TTASegmenter,
    compare,
    evaluate,
    train_refiner,
    tune,
)
from sitta_sdk.cli.batch import Batch, find_inputs

HEADS = ("refiner-universal", "refiner-camvid", "diou-universal", "diou-camvid")


def session_of(path: Path) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Idle threads that spin would slow the PyTorch case that runs next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(path, options)


class Exported(nn.Module):
    """An ONNX graph as a model, so that it is scored like any other."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.session = session_of(path)

    def forward(self, image: Tensor) -> Tensor:
        return torch.from_numpy(self.session.run(None, {"image": image.numpy()})[0])


def calls(folder: Path) -> list[list[Any]]:
    segmenter, count = source_models.load("camvid"), 12
    dusk = splits.thinned(splits.tests("camvid")["dusk"], count)
    (folder / "photos").mkdir()
    for index, (pixels, _) in enumerate(dusk):
        Image.fromarray(pixels).save(folder / "photos" / f"{index}.jpg")
    files = find_inputs([str(folder / "photos")], folder / "out")
    tensors = [segmenter.options.preprocess(pixels)[None] for pixels, _ in dusk]
    quiet = {"progress": False}
    cases = {
        "`adapt` on tensors": lambda: [segmenter.adapt(each).mask for each in tensors],
        "`predict` on JPEG files": lambda: [segmenter.predict(path).mask for path in files],
        "`sitta predict`, after loading": lambda: Batch(
            segmenter, files, Path(tempfile.mkdtemp(dir=folder)), [], 10**8
        ).run(print),
        "`evaluate`": partial(evaluate, segmenter, dusk, **quiet),
        "`tune`, one candidate": partial(
            tune, segmenter, dusk, methods=["auto"], corruptions=(), **quiet
        ),
        "`train_refiner`, universal, one epoch": partial(
            train_refiner, segmenter, dusk, head="refiner-universal", epochs=1, **quiet
        ),
    }
    seconds = timing.fastest(cases, 2)
    return [
        ["call", "seconds an image"],
        *([name, value / count] for name, value in seconds.items()),
    ]


@torch.no_grad()
def onnx_heads(folder: Path) -> list[list[Any]]:
    photo = splits.tests("camvid")["dusk"][0][0]
    given, rows = source_models.load("camvid", "none").predict(photo).probabilities, []
    for name in HEADS:
        head = (MaskRefiner if "refiner" in name else IoUEstimator).from_pretrained(
            source_models.HUB / name
        )
        head.export_onnx(folder / "head.onnx")
        exported = partial(
            session_of(folder / "head.onnx").run, None, {"probabilities": given.numpy()}
        )
        found, expected = exported()[0], head(given).numpy()
        agreement = (
            f"{np.mean(found.argmax(1) == expected.argmax(1)):.3%}" if found.ndim > 1 else ""
        )
        eager, own = timing.fastest({"eager": partial(head, given), "onnx": exported}, 10).values()
        rows.append(
            [name, f"{np.abs(found - expected).max():.0e}", agreement, 1000 * own, eager / own]
        )
    return [
        ["head", "largest error", "equal pixels", "milliseconds", "times PyTorch's speed"],
        *rows,
    ]


def onnx_adaptation(folder: Path) -> list[list[Any]]:
    sample, rows = list(splits.thinned(splits.tests("camvid")["CamVid-C"], 12)), []
    for method in ("stats", "auto", "pl"):
        segmenter, path = source_models.load("camvid", method, precision="fp32"), folder / "a.onnx"
        exporting = timing.seconds_of(partial(segmenter.export_onnx, path, sample[0][0]))
        graph = TTASegmenter(Exported(path), "none", preprocess=segmenter.options.preprocess)
        both = compare({"torch": segmenter, "onnx": graph}, sample, progress=False)
        source = both["torch"].source
        gains = [
            f"{own.miou_image - source.miou_image:+.2f} / {own.miou - source.miou:+.2f}"
            for own in (each.adapted for each in both.evaluations.values())
        ]
        image = segmenter.options.preprocess(sample[0][0])[None]
        seconds = timing.fastest(
            {"torch": partial(segmenter, image), "onnx": partial(graph.wrapped, image)}
        )
        rows.append(
            [
                f"`{method}`",
                *gains,
                *seconds.values(),
                round(path.stat().st_size / 1e6),
                round(exporting),
            ]
        )
    header = [
        "method",
        "gain in PyTorch",
        "gain in ONNX",
        "PyTorch seconds",
        "ONNX seconds",
        "MB",
        "seconds to export",
    ]
    return [header, *rows]


PARTS = {part.__name__: part for part in (calls, onnx_heads, onnx_adaptation)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}; default: all")
    for part in parser.parse_args().parts or PARTS:
        with tempfile.TemporaryDirectory() as temporary:
            results.update_table("interfaces", part, PARTS[part](Path(temporary)))
