"""Telling whether stored results come from the same weights and settings."""

from __future__ import annotations

import functools
import hashlib
import re
from types import CodeType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from sitta_sdk.segmenter import TTASegmenter

_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


def weights_digest(model: nn.Module) -> str:
    """A hash of the model's layers and of every tensor in it."""
    content = hashlib.sha256(_ADDRESS.sub("", repr(model)).encode())
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        content.update(name.encode())
        content.update(_bytes_of(tensor))
    return content.hexdigest()[:16]


def described_settings(segmenter: TTASegmenter) -> dict[str, Any]:
    """The options with the method's defaults filled in, as JSON that is alike in every process."""
    method, settings = segmenter.options.resolve()
    values = vars(segmenter.options) | vars(settings) | {"reach": method.reach} | vars(method)
    values["revision"] = method.revision
    return {name: _described(value) for name, value in values.items() if value is not None}


def _bytes_of(tensor: Tensor) -> bytes:
    return tensor.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().tobytes()


def _described(value: Any, depth: int = 6) -> Any:
    if isinstance(value, (bool, int, float, str, type(None))):
        return value
    if depth == 0:
        return type(value).__name__
    if isinstance(value, Tensor):
        return hashlib.sha256(_bytes_of(value)).hexdigest()[:16]
    if isinstance(value, (list, tuple)):
        return [_described(item, depth - 1) for item in value]
    if isinstance(value, dict):
        return {str(key): _described(item, depth - 1) for key, item in value.items()}
    if isinstance(value, nn.Module):
        return weights_digest(value)
    return _described(_parts_of(value), depth - 1)


def _parts_of(value: Any) -> Any:
    if isinstance(value, CodeType):
        return [value.co_code.hex(), value.co_names, *value.co_consts]
    if isinstance(value, FunctionType):
        enclosed = [cell.cell_contents for cell in value.__closure__ or ()]
        return [value.__code__, value.__defaults__, *enclosed]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if type(value).__repr__ is object.__repr__ and hasattr(value, "__dict__"):
        return {"class": type(value).__qualname__} | vars(value)
    return _ADDRESS.sub("", repr(value))
