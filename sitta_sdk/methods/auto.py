"""The default: mend the early statistics, look at other scales, and doubt unsure classes.

Each stage runs only if the one before shows a reason to, and no stage needs a gradient. No view
is flipped, since a mirror image swaps the classes of a model that tells left from right.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from sitta_sdk.adapters import sizes
from sitta_sdk.engine.guard import change, sketch
from sitta_sdk.engine.method import Method
from sitta_sdk.engine.scene import Scene
from sitta_sdk.methods.stats import measuring, mixed_pass


class Auto(Method):
    name = "auto"
    defaults = {"steps": 0, "lr": None, "params": None, "loss": "ce"}
    steps_if_needed = 3
    reach = 0.04

    least_shift = 0.04
    least_disagreement = 0.1
    smaller, larger = 0.7, 1.3
    # At this shift, the larger view counts half: corruption destroys fine detail first.
    half_trust_shift = 0.15
    source_vote = 2.0
    sure, doubt = 0.8, 2.5

    @contextlib.contextmanager
    def watch(self, model: nn.Module, kept: dict[str, Any]) -> Iterator[None]:
        kept["shifts"] = []
        with measuring(model, lambda measured: kept["shifts"].append(measured.shift)):
            yield

    def prepare(self, scene: Scene) -> Tensor | None:
        if scene.kept["shifts"]:
            shift = torch.stack(scene.kept["shifts"]).mean()
            scene.stop_if(shift < self.least_shift, "the BatchNorm shift is only {:.3f}", shift)
            scene.note("found a BatchNorm shift of {:.2f}", shift)
            logits = self._with_views(scene, self._mended(scene), shift)
        else:
            logits = self._with_views(scene, scene.raw_source, None)
        logits = self._doubting(scene, logits)
        if not scene.settings.steps:
            return logits
        scene.kept["target"] = scene.task.probabilities(sizes.resize(logits, scene.size))
        return None

    def loss(self, scene: Scene, logits: Tensor) -> Tensor:
        return scene.mask_loss(logits, scene.kept["target"])

    def _mended(self, scene: Scene) -> Tensor:
        return mixed_pass(scene) if scene.passes_left >= 1 else scene.raw_source

    def _with_views(self, scene: Scene, plain: Tensor, shift: Tensor | None) -> Tensor:
        """The mean of the logits at the image's own scale, a smaller and a larger one."""
        smaller = self._view(scene, self.smaller, plain)
        if smaller is None:
            scene.stop_if(shift is None, "neither statistics nor another scale can be used")
            return plain
        if shift is None:
            gap = change(scene.task, sketch(plain), sketch(smaller))
            scene.stop_if(
                gap < self.least_disagreement, "a smaller view differs by only {:.3f}", gap
            )
            scene.note("found that a smaller view differs by {:.2f}", gap)
        # The smaller view cannot see thin structures, so it has no say about them.
        correction = sizes.blurred(smaller - plain, [-(-side // 4) for side in scene.size])
        larger = self._view(scene, self.larger, plain)
        scene.note("averaged 2 scales" if larger is None else "averaged 3 scales")
        if larger is None:
            return plain + correction / 2
        if shift is None:
            return plain + (correction + larger - plain) / 3
        trust = self.half_trust_shift / (self.half_trust_shift + shift)
        # A small shift may be the image's content, so the unmended prediction keeps a vote.
        vote = self.source_vote * trust**2
        correction = correction + trust * (larger - plain) + vote * (scene.raw_source - plain)
        return plain + correction / (2 + trust + vote)

    def _view(self, scene: Scene, scale: float, plain: Tensor) -> Tensor | None:
        size = sizes.scaled(scene.size, scale)
        if scene.passes_left < 1 or size == scene.size:
            return None
        logits, _ = scene.run(scene.image, partial(sizes.rescale, size=size))
        return sizes.resize(logits, plain.shape[2:])

    def _doubting(self, scene: Scene, logits: Tensor) -> Tensor:
        """A class that is really there is somewhere nearly as sure as the surest one."""
        axes = tuple(range(2, logits.ndim))
        peaks = scene.task.probabilities(logits).amax(axes, keepdim=True)
        sureness = (peaks / peaks.amax() / self.sure).clamp(0.01, 1)
        return scene.task.handicapped(logits, -self.doubt * sureness.log())
