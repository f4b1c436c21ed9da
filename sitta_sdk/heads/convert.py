"""The checkpoints of the paper's authors, as heads."""

from __future__ import annotations

import argparse
import pickle

import torch
from torch import Tensor

from sitta_sdk.files import PathLike
from sitta_sdk.heads.estimator import IoUEstimator
from sitta_sdk.heads.refiner import MaskRefiner


def convert_checkpoint(path: PathLike) -> MaskRefiner | IoUEstimator:
    """Read a refiner or an estimator; the keys tell which. No code in the pickle is run."""
    try:
        with torch.serialization.safe_globals([argparse.Namespace]):
            checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError) as error:
        raise ValueError(
            f"{path} is damaged, or holds objects beside tensors, which are not loaded. If you "
            'trust it, save its weights alone first: torch.save({"model_seg": weights}, path).'
        ) from error
    weights = checkpoint.get("model_seg", {}) if isinstance(checkpoint, dict) else {}

    head: MaskRefiner | IoUEstimator
    if (stem := weights.get("autoenc.encoder._conv_stem.weight")) is not None:
        head = MaskRefiner(stem.shape[1], encoder="efficientnet-b0")
        head.get_submodule("network.unet").load_state_dict(_below("autoenc.", weights))
    elif (stem := weights.get("backbone.conv_stem.weight")) is not None:
        head = IoUEstimator(stem.shape[1], side=None, target="iou_loss")
        head.get_submodule("network.backbone").load_state_dict(_below("backbone.", weights))
    else:
        raise ValueError(
            f'{path} is neither a refiner nor an estimator of the paper: under "model_seg" it '
            'has no EfficientNet weights that start with "autoenc." or "backbone.".'
        )
    return head.eval()


def _below(prefix: str, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    return {key[len(prefix) :]: value for key, value in weights.items() if key.startswith(prefix)}
