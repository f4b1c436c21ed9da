"""Walking the nested containers that models take and return."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

Route = tuple[Any, ...]


def children(node: Any) -> dict[Any, Any]:
    """A container's items by key, index or field name; empty for anything else."""
    if isinstance(node, Mapping):
        return dict(node.items())
    if isinstance(node, (list, tuple)):
        return dict(enumerate(node))
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        return {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
    return dict(vars(node)) if isinstance(node, SimpleNamespace) else {}


def _rebuilt(node: Any, items: dict[Any, Any]) -> Any:
    if isinstance(node, (list, tuple)):
        is_named = hasattr(node, "_fields")
        return type(node)(*items.values()) if is_named else type(node)(items.values())
    twin = copy.copy(node)
    for key, item in items.items():
        if isinstance(node, Mapping):
            twin[key] = item
        else:
            object.__setattr__(twin, key, item)
    return twin


def tensors_in(node: Any, route: Route = ()) -> Iterator[tuple[Route, Tensor]]:
    """Every tensor, with the keys that lead to it."""
    if isinstance(node, Tensor):
        yield route, node
    for key, child in children(node).items():
        yield from tensors_in(child, (*route, key))


def item_at(node: Any, route: Route) -> Any:
    for key in route:
        node = children(node)[key]
    return node


def with_item(node: Any, route: Route, item: Any) -> Any:
    """A copy of the container that holds `item` at `route`."""
    if not route:
        return item
    items = children(node)
    return _rebuilt(node, items | {route[0]: with_item(items[route[0]], route[1:], item)})


def map_tensors(function: Callable[..., Any], node: Any, *others: Any) -> Any:
    """Apply `function` to the tensors that stand at the same place in equal containers."""
    return map_leaves(function, Tensor, node, *others)


def map_leaves(function: Callable[..., Any], kind: type, node: Any, *others: Any) -> Any:
    if isinstance(node, kind):
        return function(node, *others)
    items, other_items = children(node), [children(other) for other in others]
    mapped = {
        key: map_leaves(function, kind, item, *(other[key] for other in other_items))
        for key, item in items.items()
    }
    return node if all(mapped[key] is items[key] for key in items) else _rebuilt(node, mapped)


def with_tensors(node: Any, tensors: Iterable[Any]) -> Any:
    """A copy of the container with other tensors, given in the order of `leaves`."""
    remaining = iter(tensors)
    return map_tensors(lambda _: next(remaining), node)


def leaves(node: Any, kind: type = Tensor) -> list[Any]:
    if isinstance(node, kind):
        return [node]
    return [leaf for child in children(node).values() for leaf in leaves(child, kind)]


def join_batch(outputs: Sequence[Any]) -> Any:
    """One output from those of single images. Scalars, such as a loss, are averaged."""

    def join(*parts: Tensor) -> Tensor:
        if parts[0].ndim == 0 and parts[0].is_floating_point():
            return torch.stack(parts).mean()
        return torch.cat(parts) if parts[0].shape[:1] == (1,) else parts[0]

    return outputs[0] if len(outputs) == 1 else map_tensors(join, *outputs)
