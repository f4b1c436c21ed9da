"""From a model and its source images to a trained head, in one call."""

from __future__ import annotations

import contextlib
import copy
import tempfile
from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn

from sitta_sdk.evaluation.samples import Scorer
from sitta_sdk.files import PathLike
from sitta_sdk.fingerprint import weights_digest
from sitta_sdk.heads.estimator import IoUEstimator
from sitta_sdk.heads.refiner import MaskRefiner
from sitta_sdk.segmenter import wrap
from sitta_sdk.training.fit import Schedule, fit
from sitta_sdk.training.masks import Degrading, make_masks

_Head = TypeVar("_Head", MaskRefiner, IoUEstimator)


def train_refiner(segmenter: nn.Module, images: Any, **options: Any) -> MaskRefiner:
    """Train a refiner for a wrapper or bare model; by default the paper's, by its recipe.

    `images` is a sequence of paths, pixels or float tensors, or of (image, mask) pairs. The
    target is the mask where there is one, and else the model's prediction for the clean image.
    The returned head's `history` holds each epoch's training and validation loss.

    Keyword Args:
        head: a head to fine-tune, which is copied, or anything that `from_pretrained` takes.
            By default the paper's network starts from ImageNet weights, which are downloaded.
        attack_steps: masks from a PGD attack toward the inverted mask, one a step; 5 by default.
        corruptions: masks from this many random corruptions of each image; 0 by default.
        labels: False trains toward the clean prediction even where there are masks.
        void, classes: as for `evaluate`.
        epochs, batch_size, lr: 10, 8 and 1e-3 by default, for AdamW with a cosine decay.
        crop: (height, width) of the windows that are trained on; 256 square by default.
        validation: the share of the images that choose the best epoch; 0.1 by default.
        folder: where masks and checkpoints are kept, so that the same call goes on after a kill.
            A mask takes a byte for each pixel and class. By default a temporary folder.
        seed, progress: of all random draws, and whether to show progress bars.
    """
    return _train(MaskRefiner, segmenter, images, **options)


def train_iou_estimator(segmenter: nn.Module, images: Any, **options: Any) -> IoUEstimator:
    """Train an estimator of per-image mIoU, as `train_refiner` does, but on whole masks."""
    options.setdefault("crop", None)
    return _train(IoUEstimator, segmenter, images, **options)


def _train(
    kind: type[_Head],
    model: nn.Module,
    images: Any,
    *,
    head: Any = None,
    attack_steps: int = Degrading.attack_steps,
    corruptions: int = Degrading.corruptions,
    labels: bool = True,
    void: int | None = None,
    classes: Collection[int] | None = None,
    folder: PathLike | None = None,
    seed: int = 0,
    progress: bool = True,
    **schedule: Any,
) -> _Head:
    if isinstance(images, (str, Path)):
        raise TypeError('`images` is a sequence, such as sorted(Path(folder).glob("*.jpg")).')
    images, segmenter = images if hasattr(images, "__len__") else list(images), wrap(model)
    plan = Schedule(seed=seed, **schedule)
    if min(len(images), plan.epochs, plan.batch_size, attack_steps + corruptions) < 1:
        raise ValueError(
            "Training needs at least one image, epoch and mask in a batch, and `attack_steps` or "
            "`corruptions` above zero."
        )
    if head is not None:
        head = copy.deepcopy(kind.given(head))
        if head.config.get("target", "miou") != "miou":
            raise ValueError("A converted estimator has another target. Train without `head`.")

    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.random.fork_rng(devices=[]))
        torch.default_generator.manual_seed(seed)
        work = Path(folder or stack.enter_context(tempfile.TemporaryDirectory(prefix="sitta-")))
        how, scorer = (
            Degrading(attack_steps, corruptions, labels, seed),
            Scorer(images, void, classes),
        )
        make = partial(make_masks, segmenter, images, work / "masks", how, scorer=scorer)
        # One image first, so that a head that does not fit is refused before the long wait.
        channels = make(most=1)[0][0].shape[0]
        head = head or kind(channels, imagenet=True)
        head.check_classes(channels)
        masks = make(progress=progress)
        head.to(segmenter.as_model_input(torch.zeros(1)).device)
        head.history = fit(head, masks, work / weights_digest(head), plan, progress)
    return head
