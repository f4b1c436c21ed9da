"""The four source models of the benchmarks: their networks, recipes and cached weights."""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import segmentation_models_pytorch as smp
from safetensors.torch import load_model
from torch import Tensor, nn

from sitta_sdk import Preprocess, TTASegmenter

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
HUB = Path(__file__).parents[1] / "hub"
CACHE = Path(os.environ.get("SITTA_CACHE", Path.home() / ".cache" / "sitta"))


class DinoProbe(nn.Module):
    """A linear classifier on the patch tokens of DINOv2-small: a model without BatchNorm."""

    def __init__(self, classes: int) -> None:
        from transformers import AutoModel

        super().__init__()
        self.encoder = AutoModel.from_pretrained("facebook/dinov2-small")
        self.head = nn.Linear(self.encoder.config.hidden_size, classes)

    def forward(self, images: Tensor) -> Tensor:
        patch = self.encoder.config.patch_size
        grid = [max(1, round(side / patch)) for side in images.shape[2:]]
        # Resized, since the encoder would drop the pixels beyond its last whole patch.
        whole = nn.functional.interpolate(images, [n * patch for n in grid], mode="bilinear")
        tokens = self.encoder(whole).last_hidden_state[:, 1:]
        return self.head(tokens).transpose(1, 2).unflatten(2, grid)


def _segformer(encoder: str, width: int, classes: int, imagenet: bool) -> nn.Module:
    return smp.Segformer(
        encoder,
        encoder_weights=imagenet or None,
        decoder_segmentation_channels=width,
        classes=classes,
    )


def _vessel_unet(imagenet: bool) -> nn.Module:
    return smp.Unet(
        "tu-resnet18.a1_in1k",
        encoder_depth=3,
        encoder_weights=imagenet or None,
        decoder_channels=(64, 32, 16),
    )


@dataclass(frozen=True)
class Recipe:
    """How one source model is built and trained. `build(True)` starts from ImageNet weights.

    `size` is the short side of test images: about the scale that the model was trained at.
    """

    benchmark: str
    build: Callable[[bool], nn.Module]
    iterations: int
    batch: int
    crop: int
    scales: tuple[float, float]
    encoder_rate: float
    head_rate: float
    size: int | None = None


RECIPES = {
    "camvid": Recipe(
        "camvid",
        lambda imagenet: _segformer("tu-resnet18.a1_in1k", 64, 11, imagenet),
        iterations=1200, batch=8, crop=224, scales=(0.75, 1.4), encoder_rate=1e-3, head_rate=3e-3,
    ),
    "voc-cnn": Recipe(
        "voc",
        lambda imagenet: _segformer("tu-efficientnet_b0.ra_in1k", 96, 21, imagenet),
        iterations=900, batch=12, crop=256, scales=(0.5, 0.95), encoder_rate=3e-4, head_rate=3e-3,
        size=288,
    ),
    "voc-dino": Recipe(
        "voc",
        lambda imagenet: DinoProbe(21),
        iterations=250, batch=8, crop=224, scales=(0.5, 0.8), encoder_rate=0.0, head_rate=5e-3,
        size=252,
    ),
    "retina": Recipe(
        "retina",
        _vessel_unet,
        iterations=500, batch=8, crop=128, scales=(0.85, 1.2), encoder_rate=1e-3, head_rate=3e-3,
        size=565,
    ),
}  # fmt: skip


def weights_path(name: str) -> Path:
    return CACHE / "models" / f"{name}.safetensors"


def load(name: str, method: Any = "auto", **options: Any) -> TTASegmenter:
    """A source model, wrapped with its preprocessing. It is trained if it is not cached."""
    if not weights_path(name).exists():
        subprocess.run(
            [sys.executable, Path(__file__).with_name("train_source.py"), name], check=True
        )
    model = RECIPES[name].build(False)
    load_model(model, weights_path(name))
    preprocess = Preprocess(RECIPES[name].size, IMAGENET_MEAN, IMAGENET_STD)
    return TTASegmenter(model.eval(), method, preprocess=preprocess, **options)
