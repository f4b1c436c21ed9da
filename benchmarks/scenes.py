"""Generated scenes with the masks that photos of objects lack, and small models that segment them.

"vessels" has one class of thin branching lines. "layers" has 12 classes and "mosaic" 40, in
regions, blobs and thin strokes. "streets" has 14, and "lanes" is the same with 8. The models'
mistakes on corrupted scenes train the universal heads.
"""

from __future__ import annotations

import numpy as np
import segmentation_models_pytorch as smp
import streets
import torch
from PIL import Image, ImageDraw, ImageFilter
from safetensors.torch import load_model, save_model
from source_models import weights_path
from torch.nn import functional as F
from tqdm import trange

from sitta_sdk import Preprocess, TTASegmenter
from sitta_sdk.engine.precision import has_native_bf16
from sitta_sdk.files import atomic

CLASSES = {"vessels": 1, "layers": 12, "mosaic": 40, "streets": 14, "lanes": 8}
_STREET_TO_LANE = np.array([0, 1, 2, 3, 4, 4, 1, 4, 5, 5, 6, 6, 7, 7], np.uint8)
SIDE = 256
PREPROCESS = Preprocess(mean=0.5, std=0.25)


def _noise(random: np.random.Generator, cells: tuple[int, int]) -> np.ndarray:
    return streets.noise(random, cells, (SIDE, SIDE))


def _branch(draw: ImageDraw.ImageDraw, random: np.random.Generator, *start: float) -> None:
    x, y, angle, width = start
    for _ in range(random.integers(8, 30)):
        angle += random.normal(0, 0.25)
        end = x + 6 * np.cos(angle), y + 6 * np.sin(angle)
        draw.line([(x, y), end], fill=1, width=round(width))
        x, y = end
        if width > 1.2 and random.random() < 0.12:
            _branch(draw, random, x, y, angle + random.normal(0, 0.9), width * 0.6)


def _vessel_mask(random: np.random.Generator) -> np.ndarray:
    mask = Image.new("L", (SIDE, SIDE))
    for _ in range(random.integers(3, 9)):
        start = random.uniform([0, 0, 0, 1.5], [SIDE, SIDE, 2 * np.pi, 6])
        _branch(ImageDraw.Draw(mask), random, *start)
    return np.array(mask)


def _region_mask(random: np.random.Generator, classes: int) -> np.ndarray:
    """The first third of the classes are wide regions, the last sixth thin strokes."""
    wide, thin = classes // 3, classes - classes // 6
    regions = random.choice(wide, random.integers(3, min(wide, 7) + 1), replace=False)
    rows = np.linspace(0, 1, SIDE)[:, None]
    heights = [0.3 * _noise(random, (3, 5)) - 3 * abs(rows - random.random()) for _ in regions]
    mask = Image.fromarray(regions[np.argmax(heights, axis=0)].astype(np.uint8))
    draw = ImageDraw.Draw(mask)
    for label in random.integers(wide, classes, random.integers(6, 16)).tolist():
        centre, radius = random.uniform(0, SIDE, 2), np.exp(random.uniform(1.5, 3.7))
        if label >= thin:
            reach = random.normal(0, [6, 40] if label % 2 else [30, 30])
            draw.line([*(centre - reach), *(centre + reach)], label, int(random.integers(2, 6)))
        else:
            angles = np.sort(random.uniform(0, 2 * np.pi, 9))
            outline = np.stack([np.cos(angles), np.sin(angles)], 1) * random.uniform(0.5, 1, 2)
            draw.polygon((centre + radius * outline).ravel().tolist(), label)
    return np.array(mask)


def scene(kind: str, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Each class has a colour and a grain, varied enough that classes get confused."""
    if kind in ("streets", "lanes"):
        image, mask = streets.street(seed)
        return image, _STREET_TO_LANE[mask] if kind == "lanes" else mask
    random, looks = np.random.default_rng([CLASSES[kind], seed]), np.random.default_rng(0)
    colours, grains = looks.uniform(50, 205, (40, 3)), looks.choice([8, 24, 64, 128], (40, 2))
    if kind == "vessels":
        mask = _vessel_mask(random)
        contrast = (25 + 10 * _noise(random, (8, 8))) * mask
        shade = 12 * _noise(random, (5, 5)) + 4 * _noise(random, (70, 70)) - contrast
        image = random.uniform(90, 170, 3) + shade[..., None]
    else:
        mask = _region_mask(random, CLASSES[kind])
        image = (colours + random.normal(0, 12, (40, 3)))[mask] + 10 * _noise(random, (6, 6))[
            ..., None
        ]
        for label in np.unique(mask):
            image[mask == label] += 14 * _noise(random, tuple(grains[label]))[mask == label, None]
    photo = Image.fromarray(image.clip(0, 255).astype(np.uint8)).filter(
        ImageFilter.GaussianBlur(0.8)
    )
    return (np.array(photo) + random.normal(0, 3, image.shape)).clip(0, 255).astype(np.uint8), mask


def segmenter(kind: str) -> TTASegmenter:
    """A small model of these scenes, trained on first use in a few minutes."""
    torch.manual_seed(0)
    classes, path = CLASSES[kind], weights_path(f"scenes-{kind}")
    # From ImageNet weights, a model fails as real ones do: under noise, confidently.
    imagenet = not path.exists() or None
    if kind == "streets":
        model = smp.Segformer("tu-resnet18.a1_in1k", 5, imagenet, 48, classes=classes)
    elif kind == "lanes":
        model = smp.FPN("tu-resnet18.a1_in1k", 5, imagenet, 48, 32, classes=classes)
    elif kind == "vessels":
        model = smp.Unet("tu-test_resnet", 3, None, decoder_channels=(32, 16, 8))
    else:
        model = smp.Segformer("tu-test_resnet", 5, None, 48, classes=classes)
    if not path.exists():
        _train(model, kind, *(350, 160, 2e-3) if kind in ("streets", "lanes") else (400, 96, 8e-3))
        with atomic(path) as partial:
            save_model(model.to(memory_format=torch.contiguous_format), str(partial))
    load_model(model, path)
    return TTASegmenter(model.eval(), "none", preprocess=PREPROCESS)


def _train(model: torch.nn.Module, kind: str, iterations: int, crop: int, rate: float) -> None:
    pairs = [scene(kind, seed) for seed in range(200)]
    images = torch.stack([PREPROCESS(image) for image, _ in pairs])
    masks = torch.from_numpy(np.stack([mask for _, mask in pairs])).long()
    optimiser = torch.optim.AdamW(model.to(memory_format=torch.channels_last).parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, rate, iterations)
    for _ in trange(iterations, desc=kind, mininterval=5):
        top, left = (int(torch.randint(side - crop, ())) for side in masks.shape[1:])
        window = (
            torch.randint(len(pairs), (8,)),
            ...,
            slice(top, top + crop),
            slice(left, left + crop),
        )
        with torch.autocast("cpu", torch.bfloat16, enabled=has_native_bf16(images.device)):
            logits = model(images[window].contiguous(memory_format=torch.channels_last)).float()
        if CLASSES[kind] == 1:
            loss = F.binary_cross_entropy_with_logits(logits[:, 0], masks[window].float())
        else:
            loss = F.cross_entropy(logits, masks[window])
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        schedule.step()
