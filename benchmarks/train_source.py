"""Train source models and cache them: python benchmarks/train_source.py [NAME ...]"""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from typing import Any

import numpy as np
import splits
import torch
from safetensors.torch import save_model
from source_models import IMAGENET_MEAN, IMAGENET_STD, RECIPES, Recipe, weights_path
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision import tv_tensors
from torchvision.transforms import v2
from tqdm import trange

from sitta_sdk.engine.precision import has_native_bf16

CHECKPOINT_EVERY = 100
VOID = 255


def augmented(image: Tensor, mask: Tensor, recipe: Recipe) -> tuple[Tensor, Tensor]:
    """Scale, crop and flip only: photometric changes would rehearse the test's corruptions."""
    scale = float(torch.empty(()).uniform_(*recipe.scales))
    transform = v2.Compose(
        [
            v2.Resize(round(min(mask.shape) * scale)),
            v2.RandomCrop(
                recipe.crop, pad_if_needed=True, fill={tv_tensors.Mask: VOID, "others": 116}
            ),
            v2.RandomHorizontalFlip(),
            v2.ToDtype({tv_tensors.Image: torch.float32, "others": None}, scale=True),
            v2.Normalize(IMAGENET_MEAN, IMAGENET_STD),
        ]
    )
    image, mask = transform(image, mask)
    return image.as_subclass(Tensor), mask.as_subclass(Tensor).long()


def training_loss(logits: Tensor, masks: Tensor, class_weights: Tensor) -> Tensor:
    logits = F.interpolate(logits.float(), masks.shape[1:], mode="bilinear")
    if logits.shape[1] > 1:
        return F.cross_entropy(logits, masks, class_weights, ignore_index=VOID)
    valid = masks != VOID
    logits, truth = logits[:, 0][valid], masks[valid].float()
    dice = 2 * (logits.sigmoid() * truth).sum() / (logits.sigmoid().sum() + truth.sum() + 1)
    return F.binary_cross_entropy_with_logits(logits, truth) + 1 - dice


def class_weights_of(masks: Sequence[Tensor]) -> Tensor:
    """A mild lift for rare classes, which a few hundred images would otherwise never teach."""
    counts = sum(torch.bincount(mask.flatten(), minlength=VOID + 1) for mask in masks)
    counts = counts[: int(counts[:VOID].nonzero().max()) + 1]
    return (counts.sum() / counts.clamp_min(1)) ** 0.25


def make_optimiser(model: nn.Module, recipe: Recipe) -> torch.optim.Optimizer:
    model.encoder.requires_grad_(recipe.encoder_rate > 0)
    head = [p for name, p in model.named_parameters() if not name.startswith("encoder.")]
    groups = [
        {"params": model.encoder.parameters(), "lr": recipe.encoder_rate},
        {"params": head, "lr": recipe.head_rate},
    ]
    return torch.optim.AdamW(groups, weight_decay=0.02, fused=True)


def train(name: str) -> None:
    """Train one model into the cache. A killed run goes on from its last checkpoint."""
    recipe, path = RECIPES[name], weights_path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    pairs = [
        (
            v2.functional.to_image(image),
            tv_tensors.Mask(np.where(mask < 0, VOID, mask).astype(np.uint8)),
        )
        for image, mask in splits.source(recipe.benchmark)
    ]
    class_weights = class_weights_of([mask.as_subclass(Tensor) for _, mask in pairs])

    torch.manual_seed(0)
    model = recipe.build(True).to(memory_format=torch.channels_last).train()
    optimiser = make_optimiser(model, recipe)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimiser, [recipe.encoder_rate, recipe.head_rate], recipe.iterations, pct_start=0.1
    )
    parts: dict[str, Any] = {"model": model, "optimiser": optimiser, "schedule": schedule}
    checkpoint, partial = path.with_suffix(".checkpoint"), path.with_suffix(".partial")
    if checkpoint.exists():
        for key, state in torch.load(checkpoint, weights_only=True).items():
            parts[key].load_state_dict(state)

    progress = trange(schedule.last_epoch, recipe.iterations, desc=name, mininterval=5)
    for iteration in progress:
        torch.manual_seed(iteration)
        chosen = torch.randperm(len(pairs))[: recipe.batch]
        crops = [augmented(*pairs[index], recipe) for index in chosen]
        images, masks = (torch.stack(column) for column in zip(*crops, strict=True))
        with torch.autocast("cpu", torch.bfloat16, enabled=has_native_bf16(images.device)):
            logits = model(images.contiguous(memory_format=torch.channels_last))
        loss = training_loss(logits, masks, class_weights)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        schedule.step()
        progress.set_postfix(loss=loss.item(), refresh=False)
        if (iteration + 1) % CHECKPOINT_EVERY == 0:
            torch.save({key: part.state_dict() for key, part in parts.items()}, partial)
            partial.replace(checkpoint)

    save_model(model.to(memory_format=torch.contiguous_format), str(partial))
    partial.replace(path)
    checkpoint.unlink(missing_ok=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(RECIPES)}; default: all")
    for name in parser.parse_args().names or RECIPES:
        train(name)
