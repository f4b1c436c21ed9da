"""Time the wrapper beside the textbook loop, interleaved: python benchmarks/speed.py"""

from __future__ import annotations

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import results
import torch
from torchvision.models.segmentation import deeplabv3_resnet50

from sitta_sdk import TTASegmenter
from sitta_sdk.evaluation.tables import table

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import textbook
from toys import calibrated, images

PAPER = {"lr": 5e-2, "steps": 8, "params": "norm"}


def untrained_deeplab() -> torch.nn.Module:
    """Time does not depend on the weights, as long as the guard lets every step run."""
    model = deeplabv3_resnet50(weights_backbone=None, aux_loss=True)
    # Weak residual branches, as in a trained ResNet; at full strength the network is chaotic.
    for name, parameter in model.named_parameters():
        if name.endswith("bn3.weight"):
            torch.nn.init.constant_(parameter, 0.1)
    return model


def cases(device: torch.device, size: tuple[int, int]) -> dict[str, Callable[[], object]]:
    model = calibrated(untrained_deeplab, size=(128, 128)).to(device)
    image = images(size=size).to(device)

    def wrapped(method: str, **options: object) -> Callable[[], None]:
        segmenter = TTASegmenter(model, method, **options)

        def call() -> None:
            (report,) = segmenter.adapt(image).reports
            if report.status != "adapted":
                raise SystemExit(
                    f"{method} ended early, so its time means nothing: {report.reason}"
                )

        return call

    return {
        "textbook pl": lambda: textbook.adapt(model, image, "pl", **PAPER),
        "pl": wrapped("pl", **PAPER),
        "pl, found step size": wrapped("pl", steps=PAPER["steps"]),
        "pl, fp32": wrapped("pl", precision="fp32", **PAPER),
        "auto": wrapped("auto"),
        "stats": wrapped("stats"),
        "plain fp32 forward": torch.no_grad()(lambda: model(image)),
    }


def seconds_of(case: Callable[[], object], device: torch.device) -> float:
    began = time.perf_counter()
    case()
    if device.type != "cpu":
        torch.accelerator.synchronize()
    return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--size", type=int, nargs=2, default=(384, 512), metavar=("H", "W"))
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()

    timed = cases(options.device, tuple(options.size))
    rounds = [
        {name: seconds_of(case, options.device) for name, case in timed.items()}
        for _ in range(options.repeats)
    ]
    # The median leaves out the first round's one-off cost of choosing kernels.
    seconds = {name: statistics.median(each[name] for each in rounds) for name in timed}
    rows = [[name, value, seconds["textbook pl"] / value] for name, value in seconds.items()]
    print(table(["DeepLabV3-ResNet50", "seconds", "times as fast"], rows))
    results.save(f"speed-{options.device.type}", {"size": options.size, "seconds": seconds})


if __name__ == "__main__":
    main()
