"""The dtype and memory layout of the inner passes."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Collection
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from sitta_sdk.engine.replica import Replica

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_NAMES = {dtype: name for name, dtype in DTYPES.items()} | {torch.float64: "fp64"}
HALVES = (torch.float16, torch.bfloat16)
_REFUSAL = re.compile("type|float|half|contiguous|stride|not implemented|autocast", re.IGNORECASE)


@dataclass(frozen=True)
class Precision:
    """`autocast` is the dtype of convolutions and matrix products, where it is lowered.

    With `fast`, half-precision weights and inputs are first raised to fp32, and the copy may be
    `channels_last`. Without it, the model runs just as its owner runs it.
    """

    autocast: torch.dtype | None
    fast: bool
    channels_last: bool = False

    def suited_to(self, replica: Replica) -> Precision:
        """InstanceNorm works channels-first, so each would rearrange its features twice."""
        return replace(self, channels_last=self.fast and not replica.layers(nn.InstanceNorm2d))

    def name(self, image: Tensor) -> str:
        return _NAMES.get(self.autocast or self.converted(image[:, :, :1]).dtype, "fp32")

    def context(self, device: torch.device) -> contextlib.AbstractContextManager[object]:
        # Autocast's cache would hide updates of the weights.
        enabled = self.autocast is not None
        return torch.autocast(device.type, self.autocast, enabled=enabled, cache_enabled=False)

    def converted(self, tensor: Tensor) -> Tensor:
        return tensor.float() if self.fast and tensor.dtype in HALVES else tensor

    def laid_out(self, image: Tensor) -> Tensor:
        if self.channels_last and image.ndim == 4:
            return image.contiguous(memory_format=torch.channels_last)
        return image

    def rearranges(self, weight: Tensor) -> bool:
        """Whether it goes channels-last. A 1×1 kernel suits any input, unless it is told one."""
        return self.channels_last and weight.ndim == 4 and weight.shape[2:] != (1, 1)

    def convert(self, replica: Replica, adapted: Collection[Tensor]) -> None:
        """Cast the copy's frozen weights once, rather than in every pass."""
        if not self.fast:
            return
        if torch.__version__ < "2.14":
            # There, GroupNorm's backward pass can crash the process on a channels-last input.
            for layer in replica.layers(nn.GroupNorm):
                layer.register_forward_pre_hook(_contiguous_for_backward)
        layers = replica.layers((nn.modules.conv._ConvNd, nn.Linear))
        frozen = {id(layer._parameters.get("weight")) for layer in layers}
        frozen -= {id(replica.tensor(original)) for original in adapted}
        for original in replica.originals():
            if id(tensor := replica.tensor(original)) in frozen:
                layout = torch.channels_last if self.rearranges(tensor) else torch.preserve_format
                dtype = self.autocast or torch.promote_types(tensor.dtype, torch.float32)
                replica.put(original, tensor.to(dtype, memory_format=layout))
            elif tensor.dtype in HALVES:
                replica.put(original, tensor.float())


def _contiguous_for_backward(_: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return tuple(map(Tensor.contiguous, inputs)) if torch.is_grad_enabled() else inputs


def caller_precision(device: torch.device) -> Precision:
    """How the caller would run the model at this moment."""
    enabled = torch.is_autocast_enabled(device.type)
    return Precision(torch.get_autocast_dtype(device.type) if enabled else None, fast=False)


def precisions_to_try(option: str, image: Tensor, caller: Precision) -> list[Precision]:
    """The fastest way first. Some models fail in it: `view` may need the default layout."""
    if option != "auto":
        dtype = None if option == "fp32" else DTYPES[option]
        return [Precision(dtype, fast=True), Precision(dtype, fast=False)]
    lowered = has_native_bf16(image.device) and _survives_bf16(image)
    return [Precision(torch.bfloat16 if lowered else None, fast=True), caller]


def is_refusal(error: Exception) -> bool:
    """Whether a model's error may come from the dtype or layout that it was given."""
    return bool(_REFUSAL.search(str(error)))


def has_native_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    # oneDNN also accepts bf16 on plain AVX-512, but emulates it there, slower than fp32.
    return (
        device.type == "cpu"
        and torch.backends.mkldnn.is_available()
        and torch.cpu._is_avx512_bf16_supported()
    )


def _survives_bf16(image: Tensor) -> bool:
    """False for doubles, and for faint detail on a large offset, as in raw scanner values."""
    if image.dtype == torch.float64:
        return False
    values = image.flatten()[:: max(1, image.numel() // 4096) | 1].float()
    return bool((values - values.bfloat16()).abs().mean() <= 0.02 * values.std(correction=0))
