"""Time the wrapper beside its baselines: python benchmarks/speed.py [PART ...]

The models are untrained, since time does not depend on the weights, except in "equal_gain".
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
from functools import partial
from pathlib import Path
from typing import Any

import results
import segmentation_models_pytorch as smp
import source_models
import timing
import torch
import transformers
from torch import Tensor, nn
from torchvision.models.segmentation import deeplabv3_resnet50, lraspp_mobilenet_v3_large

from sitta_sdk import IoUEstimator, MaskRefiner, TTASegmenter
from sitta_sdk.engine.precision import has_native_bf16

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import textbook
from toys import calibrated, images

HERE = Path(__file__).parent
PAPER = {"lr": 5e-2, "steps": 8, "params": "norm"}
RATES = {"norm": PAPER["lr"], "all": 1e-4}
BUILDERS = {
    "DeepLabV3": lambda classes: deeplabv3_resnet50(
        weights_backbone=None, num_classes=classes, aux_loss=True
    ),
    "LR-ASPP": lambda classes: lraspp_mobilenet_v3_large(
        weights_backbone=None, num_classes=classes
    ),
    "U-Net": lambda classes: smp.Unet("resnet18", encoder_weights=None, classes=classes),
    "SegFormer": lambda classes: transformers.SegformerForSemanticSegmentation(
        transformers.SegformerConfig(num_labels=classes)
    ),
}


def untrained(name: str, classes: int, device: torch.device) -> nn.Module:
    def build() -> nn.Module:
        model = BUILDERS[name](classes)
        # Weak residual branches, as in a trained ResNet; at full strength the network is chaotic.
        for key, parameter in model.named_parameters():
            if key.endswith("bn3.weight"):
                nn.init.constant_(parameter, 0.1)
        return model

    return calibrated(build, size=(128, 128)).to(device)


def wrapped(model: nn.Module, batch: Tensor, method: str, **options: Any) -> timing.Case:
    """Unguarded, and `auto` on a shifted image, so that no case ends early."""
    return partial(TTASegmenter(model, method, guard=False, **options), batch)


def plain(model: nn.Module, batch: Tensor) -> timing.Case:
    return torch.no_grad()(partial(model, batch))


def textbook_batch(model: nn.Module, batch: Tensor, options: dict[str, Any]) -> object:
    return [textbook.adapt(model, each[None], "pl", **options) for each in batch]


def rounds(device: torch.device, on_cpu: int) -> int:
    """An accelerator's calls are short, and its first ones choose kernels."""
    return on_cpu if device.type == "cpu" else max(on_cpu, 5)


def reference_image(device: torch.device) -> Tensor:
    return 0.4 * images(size=(384, 512) if device.type == "cpu" else (512, 1024)).to(device)


def deeplab(device: torch.device) -> list[list[Any]]:
    model, image = untrained("DeepLabV3", 21, device), reference_image(device)
    cases = {
        "textbook `pl`": partial(textbook.adapt, model, image, "pl", **PAPER),
        "`pl`": wrapped(model, image, "pl", **PAPER),
        "`pl`, fp32": wrapped(model, image, "pl", precision="fp32", **PAPER),
        "`auto`": wrapped(model, image, "auto"),
        "`stats`": wrapped(model, image, "stats"),
        "`stats` through `adapt`": partial(TTASegmenter(model, "stats").adapt, image),
        "the same with `keep_source=False`": partial(
            TTASegmenter(model, "stats").adapt, image, keep_source=False
        ),
        "plain fp32 forward": plain(model, image),
    }
    operations = {name: timing.operations_of(case) for name, case in cases.items()}
    if device.type == "cuda":
        cases["`pl`, compiled"] = wrapped(model, image, "pl", compile=True, **PAPER)
        operations["`pl`, compiled"] = operations["`pl`"]
    # First, so that what compiling takes and keeps is counted.
    peaks = {name: timing.peak_megabytes(case, device) for name, case in cases.items()}
    seconds = timing.fastest(cases, rounds(device, 2))
    rate = timing.convolution_rate(
        torch.bfloat16 if has_native_bf16(device) else torch.float32, device
    )
    header = [
        "case",
        "seconds",
        "times the textbook's speed",
        "plain passes",
        "peak MB",
        "% of the best convolution rate",
    ]
    return [header] + [
        [
            *(name, value, seconds["textbook `pl`"] / value, value / seconds["plain fp32 forward"]),
            round(peaks[name]),
            round(100 * operations[name] / value / rate),
        ]
        for name, value in seconds.items()
    ]


def methods(device: torch.device) -> list[list[Any]]:
    model, image = untrained("DeepLabV3", 21, device), reference_image(device)
    heads = {
        "ref": {"head": MaskRefiner.from_pretrained("refiner-universal").to(device)},
        "diou": {"head": IoUEstimator.from_pretrained("diou-universal").to(device)},
    }
    rows = []
    for method, params in [(name, "norm") for name in textbook.OBJECTIVES if name != "pl"] + [
        ("pl", "all")
    ]:
        options = {"lr": 1e-4, "steps": 4, "params": params} | heads.get(method, {})
        own = wrapped(model, image, method, **options)
        cases = {"textbook": partial(textbook.adapt, model, image, method, **options), "own": own}
        seconds = timing.fastest(cases, rounds(device, 2))
        rows.append(
            [f"`{method}`, {params}", *seconds.values(), seconds["textbook"] / seconds["own"]]
        )
    return [["method", "textbook seconds", "seconds", "times as fast"], *rows]


def shapes(device: torch.device) -> list[list[Any]]:
    rows = []
    inputs = [
        (1, (128, 128), 2),
        (8, (128, 128), 150),
        (1, (512, 512), 2),
        (1, (512, 512), 150),
        (1, (1024, 2048), 2),
    ]
    for name in ("LR-ASPP", "U-Net", "SegFormer"):
        for batch, size, classes in inputs:
            model, given = (
                untrained(name, classes, device),
                0.4 * images(batch, size=size).to(device),
            )

            cases = {"auto": wrapped(model, given, "auto"), "plain": plain(model, given)}
            for params, lr in RATES.items():
                options = {"lr": lr, "steps": 2, "params": params}
                cases[f"textbook {params}"] = partial(textbook_batch, model, given, options)
                cases[params] = wrapped(model, given, "pl", **options)
            took = timing.fastest(cases, rounds(device, 1 if size[0] > 512 else 2))
            described = [name, f"{batch} × {size[0]}×{size[1]}", classes]
            rows.append(
                [
                    *described,
                    took["plain"],
                    *(took[f"textbook {params}"] / took[params] for params in RATES),
                    took["auto"] / took["plain"],
                ]
            )
    header = [
        "model",
        "input",
        "classes",
        "plain seconds",
        "`pl`, norm: times the textbook's speed",
        "`pl`, all",
        "`auto`: plain passes",
    ]
    return [header, *rows]


def equal_gain(device: torch.device) -> list[list[Any]]:
    """The paper's best on CamVid-C is `ref` with its own head, and `stats` gains more."""
    model, image = (
        source_models.load("camvid").wrapped.to(device),
        images(size=(352, 480)).to(device),
    )
    head = MaskRefiner.from_pretrained(source_models.HUB / "refiner-camvid").to(device)
    cases = {
        "textbook `ref`, tuned": partial(
            textbook.adapt, model, image, "ref", lr=5e-3, steps=10, params="all", head=head
        ),
        "`stats`": wrapped(model, image, "stats"),
        "`auto`": wrapped(model, image, "auto"),
    }
    seconds = timing.fastest(cases, rounds(device, 2))
    slowest = max(seconds.values())
    return [
        ["case", "seconds", "times as fast"],
        *([name, value, slowest / value] for name, value in seconds.items()),
    ]


def overhead(device: torch.device) -> list[list[Any]]:
    """A model that skips its layers leaves just the copying, casting and bookkeeping."""
    model, image = untrained("LR-ASPP", 21, device), 0.4 * images(size=(256, 256)).to(device)

    class Idle(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.unused, self.norm = model, nn.BatchNorm2d(3).to(device)

        def forward(self, pixels: Tensor) -> Tensor:
            return self.norm(pixels[..., ::32, ::32])

    cases = {name: wrapped(model, image, name) for name in ("pl", "auto", "stats")}
    seconds = timing.fastest(cases | {"idle": wrapped(Idle(), image, "stats")}, 20)
    rows = [
        [f"`{name}`", 1000 * seconds[name], 100 * seconds["idle"] / seconds[name]] for name in cases
    ]
    return [["method", "milliseconds", "% copying and bookkeeping"], *rows]


def compiling(device: torch.device) -> list[list[Any]]:
    model, image = untrained("LR-ASPP", 21, device), 0.4 * images(size=(512, 512)).to(device)
    rows = []
    for method in ("stats", "pl"):
        cases = {
            name: wrapped(model, image, method, compile=name == "compiled")
            for name in ("eager", "compiled")
        }
        with torch.compiler.config.patch(force_disable_caches=True):
            first = timing.seconds_of(cases["compiled"])
        eager, compiled = timing.fastest(cases, 5).values()
        pays = round(first / (eager - compiled)) if compiled < eager else "never"
        rows.append([f"`{method}`", 1000 * eager, 1000 * compiled, round(first), pays])
    return [["method", "eager ms", "compiled ms", "seconds to compile", "pays after images"], *rows]


def seconds_of_auto(name: str, classes: int, size: tuple[int, int]) -> float:
    model, image = untrained(name, classes, torch.device("cpu")), 0.4 * images(size=size)
    return timing.fastest({"": wrapped(model, image, "auto")}, 2)[""]


def huge_pages(_: torch.device) -> list[list[Any]]:
    """In fresh processes, since torch reads the setting once."""
    rows = []
    for name, classes, size in [
        ("LR-ASPP", 21, (256, 256)),
        ("LR-ASPP", 150, (512, 512)),
        ("U-Net", 2, (1024, 2048)),
    ]:
        code = f"import speed; print(speed.seconds_of_auto{name, classes, size})"
        run = partial(subprocess.check_output, [sys.executable, "-c", code], cwd=HERE)
        seconds = [float(run(env=os.environ | {"THP_MEM_ALLOC_ENABLE": on})) for on in "01"]
        rows.append([name, f"{size[0]}×{size[1]}", classes, *seconds])
    return [["model", "input", "classes", "`auto` seconds", "with huge pages"], *rows]


def starting(_: torch.device) -> list[list[Any]]:
    commands = {
        "`import torch`": ["-c", "import torch"],
        "`from sitta_sdk import TTASegmenter`": ["-c", "from sitta_sdk import TTASegmenter"],
        "`sitta --help`": ["-m", "sitta_sdk.cli", "--help"],
    }
    run = partial(subprocess.run, check=True, capture_output=True)
    seconds = timing.fastest(
        {name: partial(run, [sys.executable, *each]) for name, each in commands.items()}
    )
    return [["command", "seconds"], *map(list, seconds.items())]


PARTS = {
    part.__name__: part
    for part in (deeplab, methods, shapes, equal_gain, overhead, compiling, huge_pages, starting)
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}; default: all")
    parser.add_argument("--device", type=torch.device, default="cpu")
    arguments = parser.parse_args()
    for part in arguments.parts or PARTS:
        results.update_table(f"speed-{arguments.device.type}", part, PARTS[part](arguments.device))
