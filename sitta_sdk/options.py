"""The wrapper's options: checking them, and filling in defaults and presets."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import Any

from torch import Tensor

from sitta_sdk.adapters.outputs import Select
from sitta_sdk.engine.method import Method
from sitta_sdk.engine.precision import DTYPES
from sitta_sdk.engine.settings import Settings
from sitta_sdk.losses import MASK_LOSSES
from sitta_sdk.methods import METHODS

# The settings behind the paper's tables 2 and 4, as (lr, steps, params).
PRESETS = {
    "paper-gta5": {
        "ref": (5e-5, 9, "all"),
        "pl": (5e-5, 8, "all"),
        "ent": (1e-2, 6, "norm"),
        "augco": (3e-5, 7, "all"),
    },
    "paper-coco": {
        "ref": (5e-4, 5, "all"),
        "pl": (5e-2, 8, "norm"),
        "ent": (5e-4, 2, "all"),
        "augco": (5e-3, 10, "norm"),
    },
}
METHOD_OPTIONS = ("steps", "lr", "params", "loss", "head")


@dataclass(frozen=True)
class Options:
    """The options as the user gave them; None is "not given". `TTASegmenter` describes each."""

    method: str | Method = "auto"
    steps: int | None = None
    lr: float | None = None
    params: str | Sequence[str] | None = None
    loss: str | None = None
    head: Any = None
    preset: str | None = None
    task: str | None = None
    threshold: float | None = None
    select: Select | None = None
    output: str | None = None
    preprocess: Callable[[Any], Tensor] | None = None
    precision: str | None = None
    guard: bool | None = None
    max_passes: int | None = None
    tile: int | Sequence[int] | None = None
    compile: bool | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        if not isinstance(self.method, Method):
            check_choice("method", self.method, METHODS, ", or a Method object")
        for name, choices in _CHOICES.items():
            if getattr(self, name) is not None:
                check_choice(name, getattr(self, name), choices)
        for name, (is_valid, wanted) in _RULES.items():
            value = getattr(self, name)
            if value is not None and not is_valid(value):
                raise ValueError(f"{name}={value!r} is not valid: give {wanted}.")
        if isinstance(self.method, Method) and self.head is not None:
            raise ValueError("A Method object brings its own head. Leave `head` out.")
        if self.tile is not None and self.compile:
            raise ValueError("`compile` cannot be combined with `tile`. Leave one of the two out.")
        if self.task == "multiclass" and self.threshold is not None:
            raise ValueError('`threshold` is for task="multilabel". Leave one of the two out.')

    def resolve(self) -> tuple[Method, Settings]:
        """Given options win over the preset's, and those over the method's defaults."""
        kind = METHODS[self.method] if isinstance(self.method, str) else self.method
        given = {name: value for name, value in vars(self).items() if value is not None}
        for name in METHOD_OPTIONS:
            if name in given and name not in kind.defaults:
                users = ", ".join(key for key, other in METHODS.items() if name in other.defaults)
                raise ValueError(
                    f'Method "{kind.name}" does not use `{name}`. Leave it out'
                    + (f", or choose a method that does: {users}." if users else ".")
                )
        values = {**kind.defaults, **self._preset(kind.name), **given}
        if given.keys() & {"lr", "params", "loss"} and "steps" not in given:
            values["steps"] = values.get("steps") or kind.steps_if_needed
        method = kind if isinstance(kind, Method) else kind(*[self.head] * ("head" in values))
        names = {field.name for field in fields(Settings)} & values.keys()
        return method, Settings(**{name: values[name] for name in names})

    def _preset(self, method: str) -> dict[str, Any]:
        if self.preset is None:
            return {}
        if method not in PRESETS[self.preset]:
            raise ValueError(
                f'The paper publishes no settings for method "{method}". With '
                f"preset={self.preset!r}, choose one of: {', '.join(PRESETS[self.preset])}."
            )
        lr, steps, params = PRESETS[self.preset][method]
        return {"lr": lr, "steps": steps, "params": params, "precision": "fp32", "guard": False}


def check_choice(name: str, value: Any, choices: Collection[str], more: str = "") -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"Unknown {name} {value!r}. Choose one of: {', '.join(choices)}{more}.")


def _is_number(value: Any, lowest: float, kind: type = Real) -> bool:
    is_of_kind = isinstance(value, kind) and not isinstance(value, bool)
    return is_of_kind and lowest <= value < math.inf


def _is_patterns(value: Any) -> bool:
    is_list = isinstance(value, (list, tuple)) and all(isinstance(item, str) for item in value)
    return (isinstance(value, str) or is_list) and len(value) > 0


def _is_tile(value: Any) -> bool:
    if isinstance(value, (list, tuple)):
        return len(value) in (2, 3) and all(_is_number(side, 1, Integral) for side in value)
    return _is_number(value, 16, Integral)


_CHOICES: dict[str, Collection[str]] = {
    "loss": MASK_LOSSES,
    "preset": PRESETS,
    "task": ("multiclass", "multilabel"),
    "output": ("logits", "probabilities"),
    "precision": ("auto", *DTYPES),
}
_RULES: dict[str, tuple[Callable[[Any], bool], str]] = {
    "steps": (lambda value: _is_number(value, 0, Integral), "a whole number from 0 up"),
    "lr": (lambda value: _is_number(value, 0), "a number from 0 up, or None to have it found"),
    "params": (_is_patterns, '"norm", "all", or one or more patterns for parameter names'),
    "threshold": (lambda value: _is_number(value, 0) and 0 < value < 1, "a number between 0 and 1"),
    "select": (
        lambda value: isinstance(value, (int, str)) or callable(value),
        "an index, a key, or a function from the output to its scores",
    ),
    "preprocess": (callable, "a Preprocess, or a function from a PIL image to a tensor"),
    "guard": (lambda value: isinstance(value, bool), "True or False"),
    "max_passes": (lambda value: _is_number(value, 1, Integral), "a whole number from 1 up"),
    "tile": (_is_tile, "a side of 16 pixels or more, or one for each axis"),
    "compile": (lambda value: isinstance(value, bool), "True or False"),
    "seed": (lambda value: _is_number(value, 0, Integral), "a whole number from 0 up"),
}
