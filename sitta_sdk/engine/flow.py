"""The only decisions that an adaptation makes in Python: to end early, and to step again.

They go through one object, so that `engine.program` can record them instead of taking them.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeVar

from torch import Tensor

_State = TypeVar("_State")


class Note(NamedTuple):
    """A part of the reason: `values`, tensors too, are formatted into `text` if `applies`."""

    text: str
    values: tuple[Any, ...] = ()
    applies: Tensor | bool = True


@dataclass(frozen=True)
class Ending:
    """How an image's adaptation came out.

    Attributes:
        logits: at the model's own resolution.
        losses: one for each step; those of steps that were not taken come first, and are NaN.
        source_logits: if they were asked for.
        output: the model's own container holding the scores, if that was asked for.
    """

    status: Literal["adapted", "unchanged", "fallback"]
    notes: tuple[Note, ...]
    fault: str | None
    passes: int
    settings: dict[str, Any]
    task: Any
    logits: Tensor
    losses: Tensor | None = None
    source_logits: Tensor | None = None
    output: Any = None


class Ended(Exception):
    """Carries an early ending out of a method's code."""

    def __init__(self, ending: Ending) -> None:
        self.ending = ending


class Flow:
    """Takes each decision at once."""

    records = False

    def end_if(self, condition: Tensor | bool, ending: Callable[[], Ending]) -> None:
        if condition:
            raise Ended(ending())

    def may(self, condition: Tensor) -> bool:
        """Whether to do work that changes nothing unless `condition` holds."""
        return bool(condition)

    def repeat(
        self,
        count: int,
        step: Callable[[_State], _State],
        state: _State,
        is_pointless: Callable[[_State], bool],
    ) -> _State:
        """`is_pointless` only saves time: the steps that it skips would change no ending."""
        for _ in range(count):
            state = step(state)
            if is_pointless(state):
                break
        return state
