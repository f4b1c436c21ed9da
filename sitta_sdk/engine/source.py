"""The unadapted pass, which also shows how the model is to be fed and read."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor, nn

from sitta_sdk.adapters.activation import Activation, find_activation
from sitta_sdk.adapters.call import Call
from sitta_sdk.adapters.fitting import Fitter
from sitta_sdk.adapters.outputs import find_scores
from sitta_sdk.engine.settings import Settings
from sitta_sdk.tasks import choose_task


class Source:
    """One image's prediction by the model as its owner runs it, but in eval mode."""

    def __init__(self, model: nn.Module, call: Call, settings: Settings) -> None:
        self.call, self.fitter, self.passes = call, Fitter(), 1
        with torch.no_grad():
            self.output, self.fit = self.fitter.run(model, call)
            self.reader = find_scores(
                model, self.output, self.fit.apply(call).images, settings.select
            )
            scores = self.reader.scores(self.output)
        self.is_finite = bool(scores.amax().isfinite())

        activation = Activation.NONE
        if self.is_finite:
            can_probe = settings.max_passes != 1
            probe = (lambda: self._scores_with_graph(model)) if can_probe else None
            activation = find_activation(scores, settings.output, probe)
        if settings.task == "multilabel" and activation is Activation.SOFTMAX:
            activation = Activation.SIGMOID
        self.reader = replace(self.reader, activation=activation)
        # A spoilt image cannot show whether its scores are sigmoids, so it vetoes no threshold.
        threshold = settings.threshold if self.is_finite or settings.task else None
        is_sigmoid = activation is Activation.SIGMOID
        self.task = choose_task(settings.task, threshold, scores.shape[1], is_sigmoid)
        self.logits = self.fit.undo(self.reader.read(self.output))

    def _scores_with_graph(self, model: nn.Module) -> Tensor:
        self.passes += 1
        weights = [p for p in model.parameters() if p.is_floating_point()]
        for weight in weights:
            weight.requires_grad_(True)
        # Only the graph's shape is read, so no activation is kept for it.
        with torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: torch.empty(0)):
            scores = self.reader.scores(self.fitter.run(model, self.call)[0])
        for weight in weights:
            weight.requires_grad_(False)
        return scores
