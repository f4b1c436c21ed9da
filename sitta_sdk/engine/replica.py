"""A private copy of a model's module tree that shares the storage of its weights.

`torch.func.functional_call` swaps tensors inside the module that it is given, which other threads
would see, and `deepcopy` is slow and fails on locks and on `weight_norm`.
"""

from __future__ import annotations

import copy
import functools
from collections import OrderedDict, defaultdict
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from sitta_sdk.adapters.families import unwrapped

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_PLAIN = {bool, int, float, str, type(None)}
_TABLES = {name for name, value in vars(nn.Module()).items() if isinstance(value, (dict, set))}


def snapshot(model: nn.Module) -> nn.Module:
    """A copy with weights of its own, on the model's device."""
    replica = Replica(model)
    for original in replica.originals():
        if isinstance(original, nn.Parameter):
            replica.put(original, nn.Parameter(replica.tensor(original).clone(), False))
    return replica.module


class Replica:
    """The copy, in eval mode and with no tensor that asks for gradients."""

    def __init__(self, model: nn.Module) -> None:
        self._copies: dict[int, Any] = {}
        self._slots: dict[int, list[tuple[Any, str]]] = defaultdict(list)
        self._originals: dict[int, Tensor] = {}
        self._layers: list[nn.Module] = []
        self.module: nn.Module = self._copy(model)

    def tensor(self, original: Tensor) -> Tensor:
        """What stands in the copy for a parameter or buffer of the model."""
        table, name = self._slots[id(original)][0]
        return table[name]

    def originals(self) -> list[Tensor]:
        return list(self._originals.values())

    def layers(self, kinds: type | tuple[type, ...]) -> list[nn.Module]:
        """The copy's modules of those classes, without another walk of the tree."""
        return [layer for layer in self._layers if isinstance(layer, kinds)]

    def put(self, original: Tensor, tensor: Tensor) -> None:
        """Replace a parameter or buffer in the copy, in every place that it is tied to."""
        for table, name in self._slots[id(original)]:
            table[name] = tensor

    def _copy(self, value: Any) -> Any:
        kind = type(value)
        if kind in _PLAIN:
            return value
        if id(value) in self._copies:
            return self._copies[id(value)]
        if isinstance(value, nn.Module):
            return self._copy_module(value)
        if isinstance(value, Tensor):
            # Weights are only read. Other tensors may be state that `forward` updates in place.
            shared = isinstance(value, nn.Parameter) and not value.is_inference()
            twin = self._copies[id(value)] = value.detach() if shared else value.detach().clone()
            return twin
        if kind in (dict, OrderedDict, defaultdict):
            items = self._copies[id(value)] = value.copy()
            for key, item in list(items.items()):
                items[key] = self._copy(item)
            return items
        if kind in (list, tuple):
            return kind([item if type(item) in _PLAIN else self._copy(item) for item in value])
        return value.copy() if kind is set else self._rebound(value)

    def _copy_module(self, module: nn.Module) -> nn.Module:
        if (inner := unwrapped(module)) is not module:
            return self._copy(inner)
        if isinstance(module, torch.jit.ScriptModule):
            return self._copy_script(module)
        twin = self._copies[id(module)] = object.__new__(type(module))
        state = vars(twin)
        state.update(vars(module))
        for name, value in state.items():
            if type(value) in _PLAIN:
                continue
            # Most of a module's attributes are empty tables of hooks.
            if name in _TABLES and not value:
                state[name] = type(value)()
            elif name in _HOOKS:
                hooks = {key: self._rebound(hook, only="self") for key, hook in value.items()}
                state[name] = OrderedDict(hooks)
            else:
                state[name] = self._copy(value)
        # Not `eval()`: some layers override it to merge weights in place.
        state.update(training=False, _compiled_call_impl=None)
        self._record_slots(module, twin)
        return twin

    def _copy_script(self, module: nn.Module) -> nn.Module:
        with torch.no_grad():
            twin = self._copies[id(module)] = copy.deepcopy(module).eval()
        for part, part_twin in zip(module.modules(), twin.modules(), strict=True):
            self._record_slots(part, part_twin)
        for parameter in module.parameters():
            self.put(parameter, self.tensor(parameter).detach())
        return twin

    def _record_slots(self, module: nn.Module, twin: nn.Module) -> None:
        self._layers.append(twin)
        for table in ("_parameters", "_buffers"):
            for name, tensor in getattr(module, table).items():
                if tensor is not None:
                    self._originals[id(tensor)] = tensor
                    self._slots[id(tensor)].append((getattr(twin, table), name))

    def _rebound(self, value: Any, only: str | None = None) -> Any:
        """A callable that is tied to the model, tied to the copy instead.

        In a hook, only a closure's `self` is the model's business; the rest is the observer's.
        """
        if isinstance(value, MethodType) and isinstance(value.__self__, nn.Module):
            return MethodType(self._rebound(value.__func__, only), self._copy(value.__self__))
        if type(value) is functools.partial:
            args = [self._enclosed(arg) for arg in value.args]
            return functools.partial(self._rebound(value.func, only), *args, **value.keywords)
        if not isinstance(value, FunctionType) or not value.__closure__:
            return value
        if getattr(value, "_torchdynamo_orig_callable", None):
            return self._rebound(value._torchdynamo_orig_callable, only)  # type: ignore[attr-defined]
        self._copies[id(value)] = value  # A recursive function holds itself.
        cells = tuple(
            self._rebound_cell(cell) if only in (None, name) else cell
            for name, cell in zip(value.__code__.co_freevars, value.__closure__, strict=True)
        )
        twin = FunctionType(value.__code__, value.__globals__, None, value.__defaults__, cells)
        twin.__kwdefaults__ = value.__kwdefaults__
        self._copies[id(value)] = functools.update_wrapper(twin, value)
        return twin

    def _rebound_cell(self, cell: CellType) -> CellType:
        if cell == CellType():
            return cell
        twin = self._enclosed(cell.cell_contents)
        return cell if twin is cell.cell_contents else CellType(twin)

    def _enclosed(self, value: Any) -> Any:
        return self._copy(value) if callable(value) else value
