"""The default: mend the statistics, let several views vote, and doubt unsure classes.

No stage needs a gradient. Two numbers steer them all: the *shift* of the early BatchNorm
statistics, and how *crowded* with classes the image is.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from sitta_sdk.adapters import sizes
from sitta_sdk.engine.guard import change, sketch
from sitta_sdk.engine.method import Method
from sitta_sdk.engine.scene import Scene
from sitta_sdk.methods import batch_norm
from sitta_sdk.methods.doubt import ONLY_CONTENT, Doubt, crowding_of, sparseness_of
from sitta_sdk.methods.votes import View, Vote, mean_of, unless_sided


class Auto(Method):
    name = "auto"
    defaults = {"steps": 0, "lr": None, "params": None, "loss": "ce"}
    revision = 2
    steps_if_needed = 3
    reach = 0.04

    least_shift, least_disagreement = 0.04, 0.1
    # Showing few of a model's classes alone shifts nine in ten clean photos by up to this.
    content_shift = 0.3
    # At this shift, an image of few classes gets half the mixing: less may be its content.
    half_mixing_shift = 0.2
    early_mixing, deep_mixing = 1.0, 0.45
    # At this shift, the larger view counts half: corruption destroys fine detail first.
    half_trust_shift = 0.25
    smaller, mirrored, larger = View(0.5, grain=4), View(0.7, flip=True, grain=4), View(1.3)
    smaller_vote, mirrored_vote, larger_vote, source_vote = 1.0, 1.0, 1.0, 2.0
    # Models without BatchNorm are mostly transformers, whose coarse patches need larger views.
    plain_views = View(0.7, grain=4), View(1.5, flip=True), View(1.3)
    doubt = Doubt()

    @contextlib.contextmanager
    def watch(self, model: nn.Module, kept: dict[str, Any]) -> Iterator[None]:
        shifts = kept.setdefault("shifts", [])
        layers = batch_norm.batch_norms(model)
        with batch_norm.measuring(layers, lambda measured: shifts.append(measured.shift)):
            yield

    def prepare(self, scene: Scene) -> Tensor | None:
        if scene.kept["shifts"]:
            shift = torch.stack(scene.kept["shifts"]).mean()
            scene.stop_if(shift < self.least_shift, "the BatchNorm shift is only {:.3f}", shift)
            crowding = crowding_of(scene.task, scene.raw_source)
            self._stop_if_only_content(scene, shift, crowding)
            scene.note("found a BatchNorm shift of {:.2f}", shift)
            votes, crowding = self._mended_votes(scene, shift, crowding)
        else:
            votes, crowding = self._plain_votes(scene), crowding_of(scene.task, scene.raw_source)
            shift = torch.zeros_like(crowding)
        scene.note("averaged {} predictions", len(votes))
        scene.kept["votes"] = votes
        probabilities, logits = mean_of(scene, votes)
        logits = self.doubt(scene.task, logits, shift, crowding, probabilities)
        if not scene.settings.steps:
            return logits
        scene.kept["target"] = scene.task.probabilities(sizes.resize(logits, scene.size))
        return None

    def loss(self, scene: Scene, logits: Tensor) -> Tensor:
        return scene.mask_loss(logits, scene.kept["target"])

    def on_tile(self, scene: Scene) -> Tensor:
        """The same votes with the same statistics. One tile cannot show which class is unsure."""
        if scene.settings.steps:
            return super().on_tile(scene)
        return mean_of(scene, [vote.again(scene) for vote in scene.kept["votes"]])[1]

    def _stop_if_only_content(self, scene: Scene, shift: Tensor, crowding: Tensor) -> None:
        task, source = scene.task, scene.raw_source
        content = self.content_shift * sparseness_of(task, source, crowding)
        if scene.may(is_content := shift < self.least_shift + content):
            doubted = self.doubt(task, source, torch.zeros_like(shift), crowding)
            # Where classes do not compete, doubt changes nothing.
            answer = None if doubted is source else doubted
            scene.stop_if(is_content, ONLY_CONTENT, shift, answer=answer)

    def _mended_votes(
        self, scene: Scene, shift: Tensor, crowding: Tensor
    ) -> tuple[list[Vote], Tensor]:
        layers = batch_norm.batch_norms(scene.model)
        stored = batch_norm.statistics_of(layers)
        trust = self.half_trust_shift / (self.half_trust_shift + shift)
        boldness = shift**2 / (shift**2 + self.half_mixing_shift**2)

        def mended(view: View, weight: Tensor | float) -> list[Vote]:
            """Each view mixes in its own statistics, since a resize changes them."""
            if not view.is_possible(scene):
                return []
            batch_norm.restore(stored)
            # A crowded scene should have the training data's statistics, even the deep ones.
            early = self.early_mixing * boldness.maximum(crowding)
            deep = self.deep_mixing * crowding
            deepest = 1.0 if scene.may(crowding > 0) else batch_norm.EARLY
            with batch_norm.measuring(
                layers, lambda each: batch_norm.mix(each, early, deep), deepest
            ):
                return [Vote(view, weight, view.logits(scene), batch_norm.statistics_of(layers))]

        # Under a heavy shift the source sees few classes, so the cheapest view looks again.
        smaller = mended(self.smaller, self.smaller_vote) if scene.passes_left >= 2 else []
        for vote in smaller:
            crowding = crowding.maximum(crowding_of(scene.task, vote.logits))
        votes = mended(View(), 1.0) + smaller
        scene.note("mixed the image's statistics into the early layers")
        scene.note(
            "mixed its means into the deep ones, as it shows many classes", when=crowding > 0
        )
        votes += unless_sided(scene, votes, mended(self.mirrored, self.mirrored_vote))
        votes += mended(self.larger, self.larger_vote * trust)
        batch_norm.restore(votes[0].statistics)
        # A small shift may be the image's content, so the unmended prediction keeps a vote.
        weight = self.source_vote * trust**2 * (1 - crowding)
        return [*votes, Vote(View(), weight, scene.raw_source, stored)], crowding

    def _plain_votes(self, scene: Scene) -> list[Vote]:
        def seen(view: View) -> list[Vote]:
            return [Vote(view, 1.0, view.logits(scene), {})] if view.is_possible(scene) else []

        smaller, mirrored, larger = self.plain_views
        votes = [Vote(View(), 1.0, scene.raw_source, {}), *seen(smaller)]
        scene.stop_if(len(votes) == 1, "neither statistics nor another scale can be used")
        gap = change(scene.task, sketch(scene.raw_source), sketch(votes[1].logits))
        scene.stop_if(gap < self.least_disagreement, "a smaller view differs by only {:.3f}", gap)
        scene.note("found that a smaller view differs by {:.2f}", gap)
        votes += seen(larger)
        return votes + unless_sided(scene, votes, seen(mirrored))
