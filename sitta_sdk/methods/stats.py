"""One pass, in which BatchNorm layers take on the image's statistics as far as they are shifted."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from sitta_sdk.engine.method import Method
from sitta_sdk.engine.scene import Scene
from sitta_sdk.methods.batch_norm import Measured, batch_norms, measuring, mix
from sitta_sdk.methods.doubt import Doubt, crowding_of


class Statistics(Method):
    name = "stats"
    defaults = {}
    revision = 2
    needs_source = False

    deepest = 0.75
    mean_weight = 0.3
    gate = 0.0
    power = 2
    early = 1.0
    doubt = Doubt()
    first = 0.25
    deep_gate = 0.0

    def check(self, model: nn.Module) -> None:
        if not batch_norms(model):
            raise ValueError(
                '"stats" adapts the stored statistics of BatchNorm layers, and the model has '
                'none that can be reached. Use method="auto", which works without them.'
            )

    def prepare(self, scene: Scene) -> Tensor:
        weights, shifts = [], []

        def handle(measured: Measured) -> None:
            if measured.depth < self.first or not shifts:
                shifts.append(measured.shift)
            s = torch.stack(shifts).mean() ** self.power + 1e-12
            g = s / (s + self.gate**self.power)
            h = s / (s + self.deep_gate**self.power)
            weights.append(mix(measured, g * self.early, h * self.mean_weight))

        with measuring(batch_norms(scene.model), handle, self.deepest):
            logits, _ = scene.run(scene.image)
        scene.stop_if(not weights, "the BatchNorm layers see too few pixels to measure")
        most = torch.stack(weights).amax()
        scene.note("mixed up to {:.0%} of the image's statistics into BatchNorm layers", most)
        return self.doubt(
            scene.task, logits, torch.stack(shifts).mean(), crowding_of(scene.task, logits)
        )
