"""What both heads share: their input, and their Hub format."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import torch
from huggingface_hub import ModelHubMixin, snapshot_download
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor, nn

from sitta_sdk.bundled import bundled_models
from sitta_sdk.files import PathLike, atomic, check_version, read_json, write_json

FORMAT_VERSION = 2
CONFIG, WEIGHTS = "config.json", "model.safetensors"

_Head = TypeVar("_Head", bound="Head")


class Head(nn.Module, ModelHubMixin, library_name="sitta-sdk", tags=["image-segmentation"]):
    """`classes` is the class count that the head is for; None for a universal one."""

    kind: ClassVar[str]
    network: nn.Module

    def __init__(self, classes: int | None, **config: Any) -> None:
        super().__init__()
        self.classes = classes
        self.history: list[dict[str, float]] = []
        self.config = {"classes": classes} | config

    def check_classes(self, count: int) -> None:
        if self.classes not in (None, count):
            raise ValueError(
                f"The {self.kind} is for {self.classes} classes, but the prediction has {count}. "
                "Use one that was trained for this model, or the universal one."
            )

    def _run(self, probabilities: Tensor) -> Tensor:
        if probabilities.ndim != 4 or not probabilities.is_floating_point():
            raise ValueError(
                f"The {self.kind} takes probabilities (batch, classes, height, width); got "
                f"{probabilities.dtype} of shape {tuple(probabilities.shape)}."
            )
        self.check_classes(probabilities.shape[1])
        return self.network(probabilities.to(next(self.parameters()).dtype))

    def __call__(self, probabilities: Tensor) -> Tensor:
        # Outside `forward`, since a traced graph cannot branch on values.
        if (
            probabilities.numel()
            and not -1e-3 < probabilities.amin() <= probabilities.amax() < 1.01
        ):
            raise ValueError(
                f"The {self.kind} takes probabilities from 0 to 1, not logits or NaN. Pass "
                "`logits.softmax(1)`, or a result's `probabilities`."
            )
        return super().__call__(probabilities)

    @classmethod
    def given(cls: type[_Head], head: Any) -> _Head:
        """What a `head` option stands for: a head of this kind, or a place to load one from."""
        if isinstance(head, (str, os.PathLike)):
            return cls.from_pretrained(head)
        if not isinstance(head, cls):
            raise ValueError(
                f"The head must be of class {cls.__name__}, or a name, folder or repo of one; "
                f"got {type(head).__name__}."
            )
        return head

    @classmethod
    def from_pretrained(
        cls: type[_Head], pretrained_model_name_or_path: PathLike, **hub_options: Any
    ) -> _Head:
        """Load a bundled name, a folder or "owner/repo", in eval mode.

        `hub_options` are huggingface_hub's `revision`, `token`, `cache_dir`, `local_files_only`
        and `force_download`. Only safetensors are read, and every weight must be there.
        """
        folder = _saved_head(pretrained_model_name_or_path, hub_options)
        stored = read_json(folder / CONFIG)
        config = check_version(stored, FORMAT_VERSION, folder / CONFIG)
        if (kind := config.pop("head", None)) != cls.kind:
            raise ValueError(
                f"{folder} holds a head of kind {kind!r}, not {cls.kind!r}. "
                '"ref" takes a MaskRefiner, and "diou" an IoUEstimator.'
            )
        # Building draws initial weights, which must not move the caller's generator.
        with torch.random.fork_rng(devices=[]):
            head = cls(**config | {"imagenet": False})
        try:
            head.load_state_dict(
                head._added_since(stored["format_version"]) | load_file(folder / WEIGHTS)
            )
        except (SafetensorError, RuntimeError) as error:
            raise ValueError(
                f"{folder / WEIGHTS} is truncated, or does not fit {CONFIG}. Download or save the "
                f"head again. ({str(error)[:300]})"
            ) from error
        return head.eval()

    def export_onnx(self, path: PathLike) -> None:
        """Write one ONNX file, checked against onnxruntime, for any batch, height and width.

        Its input is "probabilities" (B, C, H, W), and its output "logits" (B, C, H, W) for a
        refiner or "iou" (B,) for an estimator.
        """
        from sitta_sdk.export.heads import export_head

        export_head(self, path)

    def _added_since(self, version: int) -> dict[str, Tensor]:
        """Weights that an older format lacks, set so that the head computes what it did."""
        return {}

    def _save_pretrained(self, save_directory: Path) -> None:
        weights = {name: tensor.cpu().contiguous() for name, tensor in self.state_dict().items()}
        with atomic(save_directory / WEIGHTS) as partial:
            partial.write_bytes(save(weights))
        header = {"format_version": FORMAT_VERSION, "head": self.kind}
        write_json(save_directory / CONFIG, header | self.config)


def kind_of(name: PathLike) -> str | None:
    """Whether a bundled name, folder or repo holds a "refiner" or an "estimator"."""
    return read_json(_saved_head(name, {}) / CONFIG).get("head")


def _saved_head(name: PathLike, hub_options: dict[str, Any]) -> Path:
    folder = _locate(name, hub_options)
    for file in (CONFIG, WEIGHTS):
        if not (folder / file).is_file():
            raise FileNotFoundError(
                f"{folder} has no {file}. Give a folder that `save_pretrained` wrote; "
                "pickled weights are not read."
            )
    return folder


def _locate(name: PathLike, hub_options: dict[str, Any]) -> Path:
    if isinstance(name, str) and name in bundled_models():
        return bundled_models()[name]
    if Path(name).is_dir():
        return Path(name)
    remedy = f"Give a folder, owner/repo on the Hub, or one of: {', '.join(bundled_models())}."
    # "runs/typo" has the form of a repo, but if runs/ is here it is not sent to the Hub.
    is_repo = isinstance(name, str) and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name)
    if not is_repo or Path(name).parent.is_dir():
        raise FileNotFoundError(f"There is no folder {os.fspath(name)}. {remedy}")
    try:
        return Path(snapshot_download(str(name), allow_patterns=[CONFIG, WEIGHTS], **hub_options))
    except (HfHubHTTPError, LocalEntryNotFoundError) as error:
        raise FileNotFoundError(
            f"{name} is no folder, and could not be had from the Hub or its cache "
            f"({type(error).__name__}). {remedy}"
        ) from error
