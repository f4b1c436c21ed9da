"""What the engine is told, and what it tells back."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from sitta_sdk.adapters.outputs import Select


@dataclass(frozen=True)
class Settings:
    """The options, with the method's defaults and the preset filled in."""

    steps: int = 0
    lr: float | None = None
    params: str | Sequence[str] | None = None
    loss: str | None = None
    task: str | None = None
    threshold: float | None = None
    select: Select | None = None
    output: str | None = None
    precision: str = "auto"
    guard: bool = True
    max_passes: int | None = None
    tile: int | Sequence[int] | None = None
    seed: int = 0


@dataclass(frozen=True)
class Report:
    """What happened to one image.

    Attributes:
        status: "adapted"; "unchanged" if there was nothing to do; "fallback" after a fault of
            this image. The last two return the source prediction.
        reason: what was done and why, in words.
        settings: the effective settings, with those found from the model.
        losses: the method's loss before each step.
        passes: forward and backward passes of the model, the source pass included.
        seconds: wall-clock time.
        fault: the kind of fault behind a fallback: "input", "source" or "diverged".
    """

    status: Literal["adapted", "unchanged", "fallback"]
    reason: str
    settings: dict[str, Any] = field(default_factory=dict)
    losses: list[float] = field(default_factory=list)
    passes: int = 0
    seconds: float = 0.0
    fault: str | None = None
