"""What a method is given: one image, and a model that it may do with as it likes."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from sitta_sdk.adapters.call import Warp
from sitta_sdk.adapters.families import drop_auxiliary_head
from sitta_sdk.adapters.sizes import resize
from sitta_sdk.engine.flow import Flow, Note
from sitta_sdk.engine.precision import Precision
from sitta_sdk.engine.settings import Settings
from sitta_sdk.engine.source import Source
from sitta_sdk.losses import MASK_LOSSES
from sitta_sdk.tasks import Task


class Scene:
    """One image's adaptation. It is dropped when the image is done.

    Attributes:
        image: (1, channels, *spatial), floating point, as the model takes it.
        size: its spatial size.
        generator: a CPU generator, seeded anew for each image.
        model: the private copy of the model. Its parameters share the user's storage, so
            replace them, and never change them in place.
        kept: whatever `prepare` wants `loss` to have.
    """

    end_if: Callable[..., None]

    def __init__(
        self, model: nn.Module, source: Source, settings: Settings, precision: Precision, flow: Flow
    ) -> None:
        self.model, self.settings = model, settings
        self._precision, self._flow = precision, flow
        self.generator = torch.Generator().manual_seed(settings.seed)
        self.kept: dict[str, Any] = {}
        self.notes: list[Note] = []
        self.own_passes = 0
        self.differentiated: list[Tensor] = []
        self.last_output: Any = None
        self.show(source)

    def show(self, source: Source) -> None:
        """Turn to an image, or to one of its tiles."""
        self._source, self._call = source, source.call.map(self._precision.converted)
        given = self._call.images
        self.image = given.to(torch.promote_types(given.dtype, torch.float32))
        self.size = tuple(given.shape[2:])
        vars(self).pop("source", None)

    @property
    def task(self) -> Task:
        """Softmax or sigmoid maths for logits."""
        return self._source.reading.task

    @property
    def raw_source(self) -> Tensor:
        """The unadapted logits at the model's own resolution."""
        return self._source.logits

    @cached_property
    def source(self) -> Tensor:
        """The unadapted logits (1, classes, *spatial)."""
        return resize(self.raw_source, self.size)

    @property
    def passes_left(self) -> float:
        """How many passes `max_passes` still allows."""
        limit = self.settings.max_passes
        return math.inf if limit is None else limit - self._source.passes - self.own_passes

    def predict(self, view: Tensor, warp: Warp | None = None) -> Tensor:
        """Differentiable logits for a view of the image, at the view's size.

        Pass a flip, crop or resize as `warp` rather than applying it to `view`: it is then also
        applied to the model's other arguments of the image's size, such as a depth map.
        """
        logits, size = self.run(view, warp)
        return resize(logits, size)

    def run(self, view: Tensor, warp: Warp | None = None) -> tuple[Tensor, torch.Size]:
        """As `predict`, but the logits at the model's own resolution, and the view's size."""
        call = self._call.with_images(view)
        call = call.warped(warp) if warp else call
        view, dtype = call.images, self._call.images.dtype
        if not dtype.is_floating_point:
            view = view.round().clamp(torch.iinfo(dtype).min, torch.iinfo(dtype).max)
        call = call.with_images(self._precision.laid_out(view.to(dtype)))
        source = self._source
        if source.has_an_output:
            drop_auxiliary_head(self.model, source.reading.reader.route)
        with self.lowered():
            output, fit = source.fitter.run(self.model, call)
        if not source.has_an_output and warp is None:
            source.stand_in(self.model, output, fit)
        logits = fit.undo(source.reading.reader.read(output))
        self.own_passes += 1
        if logits.requires_grad:
            logits.register_hook(self._count_backward)
            self.differentiated.append(logits)
        elif source.reading.reader.route is None:
            self.last_output = output
        return logits, view.shape[2:]

    def lowered(self) -> AbstractContextManager[object]:
        """The autocast context of the model's passes, for other networks to run in."""
        return self._precision.context(self.image.device)

    def mask_loss(self, logits: Tensor, target: Tensor, keep: Tensor | None = None) -> Tensor:
        """The user's choice of loss against target probabilities, over the kept pixels."""
        return MASK_LOSSES[self.settings.loss or "iou"](self.task, logits, target, keep)

    def random(self, count: int) -> Tensor:
        """Uniform numbers in 0..1, the same on every device."""
        numbers = torch.rand(count, generator=self.generator, device="cpu")
        return numbers.to(self.image, non_blocking=True)

    def note(self, text: str, *values: Any, when: Tensor | bool = True) -> None:
        """Say in the report what `prepare` did. `values`, tensors too, are formatted in later."""
        self.notes.append(Note(text, values, when))

    def stop_if(
        self, condition: Tensor | bool, text: str, *values: Any, answer: Tensor | None = None
    ) -> None:
        """Leave the image unchanged, for this reason, or end with the logits `answer`.

        Where steps or tiles need an adapted model, which logits are not, it stays unchanged.
        """
        self.end_if(condition, answer, Note(text, values))

    def may(self, condition: Tensor) -> bool:
        """Whether to do work that changes nothing unless `condition` holds.

        A compiled or exported adaptation always does it.
        """
        return self._flow.may(condition)

    def _count_backward(self, gradient: Tensor) -> None:
        self.own_passes += 1
