"""Measuring time, peak memory and arithmetic, with rival cases interleaved."""

from __future__ import annotations

import ctypes
import gc
import re
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

Case = Callable[[], object]


def seconds_of(case: Case) -> float:
    began = time.perf_counter()
    case()
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
    return time.perf_counter() - began


def fastest(cases: Mapping[str, Case], rounds: int = 3) -> dict[str, float]:
    """The best of several rounds, which leaves out the first one's choice of kernels."""
    times = [{name: seconds_of(case) for name, case in cases.items()} for _ in range(rounds)]
    return {name: min(each[name] for each in times) for name in cases}


def process_megabytes(field: str = "VmRSS") -> float:
    """On Linux. "VmHWM" is the peak."""
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def release_memory() -> None:
    gc.collect()
    ctypes.CDLL("libc.so.6").malloc_trim(0)


def peak_megabytes(case: Case, device: torch.device) -> float:
    """Beyond what was held before."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        case()
        return (torch.cuda.max_memory_allocated() - before) / 2**20
    release_memory()
    Path("/proc/self/clear_refs").write_text("5")
    before = process_megabytes()
    case()
    return process_megabytes("VmHWM") - before


class Arithmetic(TorchDispatchMode):
    """Counts the floating-point operations of the convolutions and matrix products.

    torch's `FlopCounterMode` would hold on to every pass's activations.
    """

    operations = 0

    def __torch_dispatch__(self, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = operator(*args, **kwargs or {})
        if operator is torch.ops.aten.convolution_backward.default:
            # torch's formula overlooks groups. Each gradient costs what the forward pass does.
            gradient, image, weight, *_, transposed, _, _, wanted = args
            products = (image if transposed else gradient).numel() * weight.shape[1:].numel()
            self.operations += 2 * products * sum(wanted[:2])
        elif formula := flop_registry.get(operator.overloadpacket):
            self.operations += formula(*args, **kwargs or {}, out_val=output)
        return output


def operations_of(case: Case) -> int:
    with Arithmetic() as counter:
        case()
    return counter.operations


def convolution_rate(dtype: torch.dtype, device: torch.device) -> float:
    """Operations a second on a layer that suits the hardware well."""
    layout = {"dtype": dtype, "device": device, "memory_format": torch.channels_last}
    batch = 1 if device.type == "cpu" else 64
    image, weight = (
        torch.randn(shape).to(**layout) for shape in ((batch, 512, 48, 64), (512, 512, 3, 3))
    )

    def case() -> object:
        return F.conv2d(image, weight, padding=1)

    return operations_of(case) / fastest({"": case}, 10)[""]
