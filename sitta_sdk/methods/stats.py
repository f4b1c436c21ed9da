"""One pass, in which BatchNorm layers take on the image's statistics as far as they are shifted.

A single pass cannot know whether the image is crowded with classes, so it mixes less boldly than
the default, leaves the deepest layers alone, and gives way to the source if the shift was content.
"""

from __future__ import annotations

import torch
from torch import Tensor, nn

from sitta_sdk.engine.method import Method
from sitta_sdk.engine.scene import Scene
from sitta_sdk.methods.batch_norm import Measured, batch_norms, measuring, mix
from sitta_sdk.methods.doubt import ONLY_CONTENT, Doubt, crowding_of, sparseness_of

_EARLY_MIXING, _DEEP_MIXING, _DEEPEST = 0.6, 0.35, 0.75
# Below the default's, since each layer is measured after those before it were mended.
_CONTENT_SHIFT = 0.2


class Statistics(Method):
    name = "stats"
    defaults = {}
    revision = 2
    needs_source = False

    def check(self, model: nn.Module) -> None:
        if not batch_norms(model):
            raise ValueError(
                '"stats" adapts the stored statistics of BatchNorm layers, and the model has '
                'none that can be reached. Use method="auto", which works without them.'
            )

    def prepare(self, scene: Scene) -> Tensor:
        shifts: list[Tensor] = []

        def mend(measured: Measured) -> None:
            shifts.append(measured.shift)
            mix(measured, _EARLY_MIXING, _DEEP_MIXING)

        with measuring(batch_norms(scene.model), mend, _DEEPEST):
            logits, _ = scene.run(scene.image)
        scene.stop_if(not shifts, "the BatchNorm layers see too few pixels to measure")
        shift, crowding = torch.stack(shifts).mean(), crowding_of(scene.task, logits)
        content = _CONTENT_SHIFT * sparseness_of(scene.task, logits, crowding)
        scene.stop_if(shift < content, ONLY_CONTENT, shift)
        scene.note("mixed in the image's statistics, at a mean BatchNorm shift of {:.2f}", shift)
        return Doubt()(scene.task, logits, shift, crowding)
