"""Choosing the tensors to adapt, and holding them as one vector."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

import torch
from torch import Tensor, nn

from sitta_sdk.adapters.families import class_names_of
from sitta_sdk.engine.precision import Precision
from sitta_sdk.engine.replica import Replica

# In blocks, since malloc recycles memory of this size, and maps anything far larger afresh.
Vector = list[Tensor]
_BLOCK_VALUES = 2**20


def select_parameters(
    model: nn.Module, params: str | Sequence[str] | None
) -> tuple[str | Sequence[str], list[Tensor]]:
    """The effective `params` option, and the model's tensors that it names."""
    named = {
        name: parameter
        for name, parameter in model.named_parameters(remove_duplicate=False)
        if parameter.is_floating_point()
    }
    if not named:
        raise ValueError(
            "The model has no floating-point parameters to adapt, as in a quantised or frozen "
            "graph. Wrap the model from before it was quantised or frozen."
        )
    if params is None:
        norm = _norm_parameters(model)
        params, chosen = ("norm", norm) if norm else ("all", list(named.values()))
    elif params == "norm":
        chosen = _norm_parameters(model)
        if not chosen:
            raise ValueError(
                'params="norm" selects no parameters: the model has no normalisation layer with '
                'weights. Use params="all" or name patterns, or leave the option out.'
            )
    elif params == "all":
        chosen = list(named.values())
    else:
        patterns = [params] if isinstance(params, str) else params
        chosen = [tensor for pattern in patterns for tensor in _matching(named, pattern)]
    return params, list({id(tensor): tensor for tensor in chosen}.values())


def _norm_parameters(model: nn.Module) -> list[Tensor]:
    chosen: list[Tensor] = []
    for module in model.modules():
        # By name, since frozen BatchNorm and many RMS norms share no base class with torch's.
        names = " ".join(class_names_of(module)).lower()
        if "norm" not in names or isinstance(module, (nn.Linear, nn.modules.conv._ConvNd)):
            continue
        chosen += [p for p in module.parameters(recurse=False) if p.is_floating_point()]
        chosen += [b for n, b in module.named_buffers(recurse=False) if n in ("weight", "bias")]
    return chosen


def _matching(named: dict[str, nn.Parameter], pattern: str) -> list[Tensor]:
    found: list[Tensor] = [
        parameter
        for name, parameter in named.items()
        if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")
    ]
    if not found:
        prefixes = ", ".join(list(dict.fromkeys(name.partition(".")[0] for name in named))[:8])
        raise ValueError(
            f'params={pattern!r} selects no parameters. Use "norm", "all", or a pattern such as '
            f'"*.bias" for the names in `model.named_parameters()`, which start with: {prefixes}.'
        )
    return found


class ParameterVector:
    """The adapted tensors end to end, so that an update is a few operations for any model."""

    def __init__(self, replica: Replica, originals: Sequence[Tensor], precision: Precision) -> None:
        self._replica, self._blocks, size = replica, list[list[_Member]](), _BLOCK_VALUES
        for original in originals:
            if size >= _BLOCK_VALUES:
                self._blocks.append([])
                size = 0
            # Kernels lie in the layout of the passes, or each convolution would rearrange its own.
            tensor, is_moved = replica.tensor(original), precision.rearranges(original)
            template = tensor.movedim(1, -1) if is_moved else tensor
            self._blocks[-1].append(_Member(original, template, is_moved))
            size += tensor.numel()

    def initial(self) -> Vector:
        templates = [member.template for block in self._blocks for member in block]
        dtypes = (template.dtype for template in templates)
        dtype = functools.reduce(torch.promote_types, dtypes, torch.float32)
        return [
            torch.cat([each.template.flatten().to(templates[0].device, dtype) for each in block])
            for block in self._blocks
        ]

    def load(self, vector: Vector) -> None:
        """Make the copy compute with `vector`, differentiably."""
        for block, values in zip(self._blocks, vector, strict=True):
            pieces = values.split([member.template.numel() for member in block])
            for (original, template, is_moved), piece in zip(block, pieces, strict=True):
                tensor = piece.view(template.shape).to(template)
                self._replica.put(original, tensor.movedim(-1, 1) if is_moved else tensor)


class _Member(NamedTuple):
    original: Tensor
    template: Tensor
    is_moved: bool
