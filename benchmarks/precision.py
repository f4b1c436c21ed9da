"""What bf16 changes in the scores, on the tuning splits: python benchmarks/precision.py"""

from __future__ import annotations

import contextlib
from typing import Any

import results
import source_models
import splits
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from sitta_sdk import compare
from sitta_sdk.adapters.containers import map_tensors
from sitta_sdk.engine.precision import has_native_bf16

aten = torch.ops.aten
CASES = {
    ("camvid", 20): ("stats", "auto", "pl"),
    ("voc-cnn", 30): ("auto",),
    ("voc-cnn", 150): ("auto",),
    ("retina", 4): ("stats", "auto", "pl"),
}


class EmulatedProducts(TorchDispatchMode):
    """Sums products of bf16 in fp32 and rounds, as the hardware does, at the speed of fp32."""

    products = (aten.convolution, aten.convolution_backward, aten.mm, aten.addmm, aten.bmm)

    def __torch_dispatch__(self, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operator.overloadpacket not in self.products or args[0].dtype != torch.bfloat16:
            return operator(*args, **kwargs or {})
        exact = operator(*map_tensors(torch.Tensor.float, args), **kwargs or {})
        return map_tensors(torch.Tensor.bfloat16, exact)


def measure(model: str, images: int, method: str) -> list[Any]:
    segmenters = {
        name: source_models.load(model, method, precision=name) for name in ("fp32", "bf16")
    }
    sample = splits.tuning(source_models.RECIPES[model].benchmark, images)
    with contextlib.nullcontext() if has_native_bf16(torch.device("cpu")) else EmulatedProducts():
        exact, fast = (each.adapted for each in compare(segmenters, sample).evaluations.values())
    changes = fast.miou_image - exact.miou_image, fast.miou - exact.miou
    return [model, images, f"`{method}`", *(f"{change:+.2f}" for change in changes)]


if __name__ == "__main__":
    header = ["model", "images", "method", "change per image", "change of dataset"]
    rows = [measure(*case, method) for case, methods in CASES.items() for method in methods]
    results.update_table("precision", "bf16", [header, *rows])
