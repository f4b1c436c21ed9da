"""The options that name a model and say how it is wrapped."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from sitta_sdk.cli.plumbing import listed

if TYPE_CHECKING:
    from sitta_sdk import Preprocess, TTASegmenter

_MODEL = (
    "torchvision:NAME, smp:REPO_OR_FOLDER, transformers:REPO_OR_FOLDER, file.py:factory or "
    "package.module:factory."
)


@dataclass
class MethodOptions:
    method: Annotated[str | None, Option(help="auto, stats, none, or one of the paper's.")] = None
    steps: Annotated[int | None, Option(help="Gradient steps.")] = None
    lr: Annotated[float | None, Option(help="SGD rate; found for each image by default.")] = None
    params: Annotated[str | None, Option(help="norm, all, or name patterns with commas.")] = None
    loss: Annotated[str | None, Option(help="iou or ce.")] = None
    head: Annotated[str | None, Option(help="For ref and diou: a name, folder or repo.")] = None
    preset: Annotated[str | None, Option(help="paper-coco or paper-gta5.")] = None

    def given(self) -> dict[str, Any]:
        patterns = listed(self.params, str, "--params")
        return _given(vars(self) | {"params": patterns if len(patterns) > 1 else self.params})


@dataclass
class ModelOptions:
    model: Annotated[str, Argument(help=_MODEL)]
    settings: Annotated[Path | None, Option(help="A folder of saved settings.")] = None
    device: Annotated[str | None, Option(help="Such as cpu or cuda:1; a GPU by default.")] = None
    mean: Annotated[str | None, Option(help="Subtracted after scaling: 0.485,0.456,0.406.")] = None
    std: Annotated[str | None, Option(help="Divided by after that: 0.229,0.224,0.225.")] = None
    scale: Annotated[float | None, Option(help="Multiplies pixels; 1/255 by default.")] = None
    size: Annotated[str | None, Option(help="The model's input: HEIGHT,WIDTH or short side.")] = (
        None
    )
    channel_order: Annotated[str | None, Option(help="rgb, bgr or grey.")] = None
    task: Annotated[str | None, Option(help="multiclass or multilabel.")] = None
    threshold: Annotated[float | None, Option(help="For multilabel; 0.5 by default.")] = None
    select: Annotated[str | None, Option(help="The index or key of the model's scores.")] = None
    precision: Annotated[str | None, Option(help="auto, fp32, bf16 or fp16.")] = None
    guard: Annotated[bool | None, Option(help="Fall back if an image's steps diverge.")] = None
    max_passes: Annotated[int | None, Option(help="A cap on an image's passes.")] = None
    tile: Annotated[int | None, Option(help="For large images: the side of the tiles.")] = None
    compile: Annotated[bool | None, Option(help="For many images of one size.")] = None
    seed: Annotated[int | None, Option(help="Of the methods' random draws.")] = None

    def load(self, **method_options: Any) -> "tuple[TTASegmenter, Sequence[str] | None]":
        """The wrapper and its class names. Flags win over settings, and those over the model's."""
        from sitta_sdk import TTASegmenter
        from sitta_sdk.adapters.zoo import load_model
        from sitta_sdk.saved_settings import load_options

        saved = load_options(self.settings) if self.settings else {}
        loaded = load_model(self.model)
        segmenter = loaded.model
        if not isinstance(segmenter, TTASegmenter):
            segmenter = TTASegmenter(segmenter.eval(), preprocess=loaded.preprocess)
        segmenter = segmenter.with_options(**saved)

        names = (
            "task",
            "threshold",
            "select",
            "precision",
            "guard",
            "max_passes",
            "tile",
            "compile",
            "seed",
        )
        flags = _given({name: getattr(self, name) for name in names})
        if self.select and self.select.lstrip("-").isdigit():
            flags["select"] = int(self.select)
        preprocess = self._preprocess(segmenter.options.preprocess)
        segmenter = segmenter.with_options(**flags, **method_options, preprocess=preprocess)
        return segmenter.to(chosen_device(self.device)), loaded.class_names

    def _preprocess(self, current: Any) -> "Preprocess":
        from sitta_sdk import Preprocess

        size = listed(self.size, int, "--size")
        flags: dict[str, Any] = {
            "size": size[0] if len(size) == 1 else size or None,
            "mean": listed(self.mean, float, "--mean") or None,
            "std": listed(self.std, float, "--std") or None,
            "scale": self.scale,
            "channel_order": self.channel_order,
        }
        flags = _given(flags)
        if isinstance(current, Preprocess):
            return Preprocess(**vars(current) | flags)
        if current is not None and not flags:
            return current
        if not flags.keys() & {"mean", "std", "scale"}:
            raise ValueError(
                f"The preprocessing of {self.model} is not stated, and is never guessed. Pass "
                "--mean and --std (--mean 0 --std 1 for pixels from 0 to 1), or have the factory "
                "return TTASegmenter(model, preprocess=...)."
            )
        return Preprocess(**flags)


def chosen_device(name: str | None) -> Any:
    """Under `torchrun`, each process of a node takes a GPU of its own."""
    import torch

    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        if device.type == "cuda" and device.index is None:
            rank = int(os.environ.get("LOCAL_RANK", 0))
            device = torch.device("cuda", rank % max(1, torch.cuda.device_count()))
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError) as error:
        raise ValueError(
            f"The device {name!r} cannot be used: {error}. Try --device cpu."
        ) from None
    return device


def _given(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}
