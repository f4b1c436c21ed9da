"""Training masks on disk: made once, one file for each source image."""

from __future__ import annotations

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor
from torch.nn import functional as F
from tqdm.auto import trange

from sitta_sdk.adapters.preprocess import model_input
from sitta_sdk.adapters.sizes import resize
from sitta_sdk.evaluation.samples import Sample, Scorer, run_image
from sitta_sdk.files import atomic
from sitta_sdk.fingerprint import described_settings, weights_digest
from sitta_sdk.segmenter import TTASegmenter
from sitta_sdk.tasks import Multiclass, Multilabel, Task
from sitta_sdk.training import degrade

# Logits are stored as bytes, in steps of 1/16 from -8 to 8.
_LEVELS = 16


@dataclass(frozen=True)
class Degrading:
    """How many masks of each kind an image gives beside its clean one, and against what target."""

    attack_steps: int = 5
    corruptions: int = 0
    labels: bool = True
    seed: int = 0


@dataclass(frozen=True)
class StoredMask:
    """One of the predictions in a file, with the file's target."""

    path: Path
    index: int
    shape: tuple[int, ...]
    task: Task

    def read(self, window: tuple[slice, slice]) -> tuple[Tensor, Tensor]:
        """Logits (C, h, w), and the target in the form of the task's mask, with -1 for void."""
        with safe_open(self.path, "pt") as file:
            logits = file.get_slice("logits")[self.index][(..., *window)]
            return logits / _LEVELS, file.get_tensor("target")[(..., *window)].long()


def make_masks(
    segmenter: TTASegmenter,
    images: Any,
    folder: Path,
    how: Degrading,
    *,
    scorer: Scorer | None = None,
    most: int | None = None,
    progress: bool = False,
) -> list[list[StoredMask]]:
    """For each image its masks, which are computed only if `folder` does not hold them yet."""
    source, scorer = segmenter.with_options(method="none"), scorer or Scorer(images)
    origin = json.dumps([weights_digest(source.wrapped), described_settings(source), vars(how)])
    if scorer.void is not None or scorer.classes:
        origin += json.dumps(scorer.described())
    made = []
    for index in trange(most or len(images), desc="masks", unit="image", disable=not progress):
        sample = _sample(images, index)
        # Named by all that it depends on, so a file of other weights or data is never mistaken.
        path = folder / f"{hashlib.sha256((origin + sample.digest).encode()).hexdigest()[:24]}.st"
        if not path.exists():
            _write(path, source, sample, scorer, how)
        made.append(stored_masks(path))
    return made


def stored_masks(path: Path) -> list[StoredMask]:
    with safe_open(path, "pt") as file:
        count, *shape = file.get_slice("logits").get_shape()
        threshold = file.metadata().get("threshold")
    task = Multilabel(float(threshold)) if threshold else Multiclass()
    return [StoredMask(path, index, tuple(shape), task) for index in range(count)]


def _sample(images: Any, index: int) -> Sample:
    item = images[index]
    image, mask = item if isinstance(item, (tuple, list)) else (item, np.zeros(0))
    return Sample.of(images, index, (image, mask))


def _write(
    path: Path, source: TTASegmenter, sample: Sample, scorer: Scorer, how: Degrading
) -> None:
    image = sample.image
    clean = run_image(source, image)
    if len(clean.size) != 2 or clean.reports[0].fault:
        raise ValueError(
            f"Heads train on 2D images with finite predictions, and {sample.about.name} gave "
            f"{clean!r}: {clean.reports[0].reason}. Remove it, or pass a volume's slices."
        )
    # Heads are given the prediction at the size of the model's input.
    fed = image if isinstance(image, Tensor) else model_input(source.options.preprocess, image)
    size = fed.shape[-2:]
    versions = [clean.raw_logits]
    if how.attack_steps:
        versions += degrade.attacked(source, image, how.attack_steps)
    if how.corruptions:
        random = np.random.default_rng([how.seed, sample.index])
        versions += degrade.corrupted(source, image, how.corruptions, random)

    target = clean.at_size(size).mask[0]
    if how.labels and sample.mask.size:
        label = scorer.label(sample, clean).float()
        label = F.interpolate(label.view(1, -1, *label.shape[-2:]), size, mode="nearest-exact")
        target = label.view(target.shape)
    threshold = getattr(clean.task, "threshold", None)
    logits = torch.cat([_as_bytes(resize(each, size), threshold is None) for each in versions])
    with atomic(path) as partial:
        tensors = {"logits": logits.contiguous(), "target": target.short().contiguous()}
        save_file(tensors, partial, {"threshold": str(threshold or "")})


def _as_bytes(logits: Tensor, is_softmax: bool) -> Tensor:
    if is_softmax:
        logits = logits - logits.amax(1, keepdim=True) + 127 / _LEVELS
    return (logits * _LEVELS).round().clamp(-128, 127).to(torch.int8)
