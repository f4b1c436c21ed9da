"""The training loop: validation, the best weights, and a checkpoint to go on from."""

from __future__ import annotations

import copy
import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tqdm.auto import tqdm

from sitta_sdk.engine.precision import has_native_bf16
from sitta_sdk.files import atomic
from sitta_sdk.heads.base import Head
from sitta_sdk.heads.universal import UniversalRefiner
from sitta_sdk.training.masks import StoredMask
from sitta_sdk.training.objectives import Example, batch_loss

_WARM_UP = 0.05


@dataclass(frozen=True)
class Schedule:
    """`crop` is (height, width) of the random training windows; None is all of a mask."""

    epochs: int = 10
    batch_size: int = 8
    lr: float = 1e-3
    crop: tuple[int, int] | None = (256, 256)
    validation: float = 0.1
    seed: int = 0

    def __post_init__(self) -> None:
        is_window = self.crop is None or (np.shape(self.crop) == (2,) and min(self.crop) >= 32)
        if not (is_window and self.lr > 0 and 0 <= self.validation < 1):
            raise ValueError(
                f"Got crop={self.crop}, lr={self.lr} and validation={self.validation}. Give a "
                "(height, width) from 32 up or None, a rate above 0, and a share below 1."
            )


def fit(
    head: Head,
    images: Sequence[Sequence[StoredMask]],
    folder: Path,
    schedule: Schedule,
    progress: bool = True,
) -> list[dict[str, float]]:
    """Train `head` to the weights of its best epoch, and return each epoch's losses.

    `images` holds the masks of each source image, which stay on one side of the validation split.
    """
    order = np.random.default_rng(schedule.seed).permutation(len(images))
    cut = min(math.ceil(schedule.validation * len(images)), len(images) - 1)
    held_out, masks = ([m for n in part for m in images[n]] for part in np.split(order, [cut]))
    batches = math.ceil(len(masks) / schedule.batch_size)
    total = schedule.epochs * batches

    head.to(memory_format=torch.channels_last).requires_grad_()
    optimiser = torch.optim.AdamW(head.parameters(), schedule.lr)
    run = repr((head.kind, head.config, schedule, [each[0].path.name for each in images]))
    path = folder / f"checkpoint-{hashlib.sha256(run.encode()).hexdigest()[:16]}.pt"
    state: dict[str, Any] = {"history": [], "best": None}
    if path.exists():
        state = torch.load(path, map_location="cpu", weights_only=True)
        head.load_state_dict(state["head"])
        optimiser.load_state_dict(state["optimiser"])

    history, done = state["history"], len(state["history"]) * batches
    with tqdm(
        desc="training", total=total, initial=done, unit="batch", disable=not progress
    ) as bar:
        for epoch in range(len(history), schedule.epochs):
            random, losses = np.random.default_rng([schedule.seed, epoch]), []
            head.train()
            for batch in np.array_split(random.permutation(len(masks)), batches):
                done += 1
                warm, left = min(1, done / (_WARM_UP * total)), math.cos(math.pi * done / total)
                optimiser.param_groups[0]["lr"] = schedule.lr * warm * (1.02 + left) / 2.02
                loss = _loss(head, [masks[n] for n in batch], schedule.crop, random)
                optimiser.zero_grad()
                loss.backward()
                torch.nn.utils.clip_grad_norm_(head.parameters(), 1.0)
                optimiser.step()
                losses.append(loss.item())
                bar.update()

            scores = {"training": float(np.mean(losses))}
            scores["validation"] = _validate(head, held_out, schedule) or scores["training"]
            if not math.isfinite(sum(scores.values())):
                raise ValueError(f"Training diverged in epoch {epoch + 1}. Use a lower `lr`.")
            if all(scores["validation"] < earlier["validation"] for earlier in history):
                state["best"] = copy.deepcopy(head.state_dict())
            history.append(scores)
            bar.set_postfix(scores)
            state |= {"head": head.state_dict(), "optimiser": optimiser.state_dict()}
            with atomic(path) as partial:
                torch.save(state, partial)

    head.load_state_dict(state["best"])
    head.zero_grad()
    head.eval()
    return history


@torch.no_grad()
def _validate(head: Head, masks: Sequence[StoredMask], schedule: Schedule) -> float:
    head.eval()
    random = np.random.default_rng(schedule.seed)
    return sum(_loss(head, [mask], schedule.crop, random).item() / len(masks) for mask in masks)


def _loss(
    head: Head, masks: Sequence[StoredMask], crop: tuple[int, int] | None, random: Any
) -> torch.Tensor:
    device, examples = next(head.parameters()).device, []
    if crop and head.classes:
        # BatchNorm needs the whole batch in one tensor.
        crop = tuple(np.min([crop, *(mask.shape[1:] for mask in masks)], axis=0))
    for mask in masks:
        sides = np.minimum(crop or mask.shape[1:], mask.shape[1:])
        starts = random.integers(0, np.subtract(mask.shape[1:], sides) + 1)
        rows, columns = map(slice, starts.tolist(), (starts + sides).tolist())
        logits, target = mask.read((rows, columns))
        if head.training and isinstance(head.network, UniversalRefiner):
            # Other models are calibrated otherwise. A softmax ignores the offset.
            logits = logits * random.uniform(0.7, 1.4) + random.uniform(-1, 2)
        examples.append(Example(logits[None].to(device), target[None].to(device), mask.task))
    with torch.autocast(device.type, torch.bfloat16, enabled=has_native_bf16(device)):
        return batch_loss(head, examples)
