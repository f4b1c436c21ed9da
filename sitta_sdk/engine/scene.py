"""What a method is given: one image, and a model that it may do with as it likes."""

from __future__ import annotations

import math
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from sitta_sdk.adapters.call import Warp
from sitta_sdk.adapters.sizes import resize
from sitta_sdk.engine.precision import Precision
from sitta_sdk.engine.settings import Settings
from sitta_sdk.engine.source import Source
from sitta_sdk.losses import MASK_LOSSES


class Stop(Exception):
    """The image keeps its source prediction, for the reason given."""


class Scene:
    """One image's adaptation. It is dropped when the image is done.

    Attributes:
        image: (1, channels, *spatial), floating point, as the model takes it.
        size: its spatial size.
        raw_source: the unadapted logits at the model's own resolution.
        task: softmax or sigmoid maths for logits.
        generator: a CPU generator, seeded anew for each image.
        model: the private copy of the model. Its parameters share the user's storage, so
            replace them, and never change them in place.
        kept: whatever `prepare` wants `loss` to have.
    """

    def __init__(
        self, model: nn.Module, source: Source, settings: Settings, precision: Precision
    ) -> None:
        self.model, self.task, self.settings = model, source.task, settings
        self._source, self._precision = source, precision
        self._call = source.call.map(precision.converted)
        given = self._call.images
        self.image = given.to(torch.promote_types(given.dtype, torch.float32))
        self.generator = torch.Generator().manual_seed(settings.seed)
        self.size, self.raw_source = tuple(given.shape[2:]), source.logits
        self.kept: dict[str, Any] = {}
        self.notes: list[tuple[str, tuple[Any, ...]]] = []
        self.passes = source.passes
        self.differentiated: list[Tensor] = []
        self.last_output: Any = None

    @cached_property
    def source(self) -> Tensor:
        """The unadapted logits (1, classes, *spatial)."""
        return resize(self.raw_source, self.size)

    @property
    def passes_left(self) -> float:
        """How many passes `max_passes` still allows."""
        limit = self.settings.max_passes
        return math.inf if limit is None else limit - self.passes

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
        with self.lowered():
            output, fit = self._source.fitter.run(self.model, call)
        logits = fit.undo(self._source.reader.read(output))
        self.passes += 1
        if logits.requires_grad:
            logits.register_hook(self._count_backward)
            self.differentiated.append(logits)
        elif self._source.reader.route is None:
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
        return torch.rand(count, generator=self.generator, device="cpu").to(self.image)

    def note(self, text: str, *values: Any) -> None:
        """Say in the report what `prepare` did. `values`, tensors too, are formatted in later."""
        self.notes.append((text, values))

    def stop_if(self, condition: Tensor | bool, text: str, *values: Any) -> None:
        """Leave the image unchanged, for this reason."""
        if condition:
            raise Stop(text.format(*values))

    def _count_backward(self, gradient: Tensor) -> None:
        self.passes += 1
