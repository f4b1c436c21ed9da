"""The unadapted pass, and what it shows of how the model is to be fed and read."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from sitta_sdk.adapters.activation import Activation, are_clearly_logits, find_activation
from sitta_sdk.adapters.call import Call
from sitta_sdk.adapters.containers import map_tensors
from sitta_sdk.adapters.fitting import Fit, Fitter
from sitta_sdk.adapters.outputs import Reader, find_scores
from sitta_sdk.engine.precision import HALVES, caller_precision
from sitta_sdk.engine.replica import Replica
from sitta_sdk.engine.settings import Settings
from sitta_sdk.tasks import Task, choose_task


@dataclass(frozen=True)
class Reading:
    """Where a model's scores are, and what they mean."""

    reader: Reader
    task: Task


class Source:
    """One image's prediction by the model as its owner runs it, but in eval mode.

    The pass runs when something of it is first needed, which for some methods is never.
    """

    def __init__(
        self, model: nn.Module, call: Call, settings: Settings, reading: Reading | None = None
    ) -> None:
        self.call, self.fitter, self.passes = call, Fitter(), 0
        self.caller = caller_precision(call.images.device)
        self._model, self._settings, self._reading = model, settings, reading
        self._exact: tuple[Any, Fit, Tensor] | None = None
        self._first_output: Any = None

    @property
    def reading(self) -> Reading:
        if self._reading is None:
            self.run()
        assert self._reading is not None
        return self._reading

    @property
    def logits(self) -> Tensor:
        """At the model's own resolution."""
        return self._pass()[2]

    @property
    def container(self) -> Any:
        """An output of the model for this image, to write other scores into."""
        return self._pass()[0] if self._first_output is None else self._first_output

    @property
    def has_an_output(self) -> bool:
        return self._exact is not None or self._first_output is not None

    def output(self) -> Any:
        """What the model gave, without any padding."""
        output, fit, logits = self._pass()
        reader = self.reading.reader
        return reader.write(output, logits) if fit.pads and reader.route is not None else output

    def run(self, replica: nn.Module | None = None) -> None:
        """Make the pass now, on an unchanged copy of the model if there is one."""
        module = Replica(self._model).module if replica is None else replica
        with torch.no_grad(), self.caller.context(self.call.images.device):
            output, fit = self.fitter.run(module, self.call)
            self.passes += 1
            self._reading = self._reading or self._read(module, output, fit)
        self._exact = output, fit, fit.undo(self._reading.reader.read(output))

    def stand_in(self, module: nn.Module, output: Any, fit: Fit) -> None:
        """Learn from a faster pass over the image what the source pass would have shown."""
        self._first_output = map_tensors(_as_fp32, output)
        if self._reading is None:
            reader = self._find_scores(module, self._first_output, fit)
            scores = reader.scores(self._first_output)
            if self._settings.output != "probabilities" and are_clearly_logits(scores):
                task, threshold = self._settings.task, self._settings.threshold
                self._reading = Reading(
                    reader, choose_task(task, threshold, scores.shape[1], False)
                )

    def _pass(self) -> tuple[Any, Fit, Tensor]:
        if self._exact is None:
            self.run()
        assert self._exact is not None
        return self._exact

    def _find_scores(self, module: nn.Module, output: Any, fit: Fit) -> Reader:
        return find_scores(module, output, fit.apply(self.call).images, self._settings.select)

    def _read(self, module: nn.Module, output: Any, fit: Fit) -> Reading:
        settings, reader = self._settings, self._find_scores(module, output, fit)
        scores = reader.scores(output)
        is_finite, activation = bool(scores.amax().isfinite()), Activation.NONE
        if is_finite:
            can_probe = settings.max_passes != 1
            probe = (lambda: self._scores_with_graph(module, reader)) if can_probe else None
            activation = find_activation(scores, settings.output, probe)
        if settings.task == "multilabel" and activation is Activation.SOFTMAX:
            activation = Activation.SIGMOID
        # A spoilt image cannot show whether its scores are sigmoids, so it vetoes no threshold.
        threshold = settings.threshold if is_finite or settings.task else None
        is_sigmoid = activation is Activation.SIGMOID
        task = choose_task(settings.task, threshold, scores.shape[1], is_sigmoid)
        return Reading(replace(reader, activation=activation), task)

    def _scores_with_graph(self, module: nn.Module, reader: Reader) -> Tensor:
        self.passes += 1
        weights = [p for p in module.parameters() if p.is_floating_point()]
        for weight in weights:
            weight.requires_grad_(True)
        # Only the graph's shape is read, so no activation is kept for it.
        forget = torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: torch.empty(0))
        with torch.enable_grad(), forget:
            scores = reader.scores(self.fitter.run(module, self.call)[0])
        for weight in weights:
            weight.requires_grad_(False)
        return scores


def _as_fp32(tensor: Tensor) -> Tensor:
    return tensor.detach().to(torch.float32 if tensor.dtype in HALVES else tensor.dtype)
