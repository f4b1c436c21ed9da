"""Augmentation consistency (the paper's appendix B.4): learn a zoomed view where it is reliable."""

from functools import partial

from torch import Tensor

from sitta_sdk.engine.method import Method
from sitta_sdk.engine.scene import Scene
from sitta_sdk.methods.views import jittered, zoomed

_CONFIDENT = 0.8


class AugmentationConsistency(Method):
    name = "augco"
    defaults = {"steps": 4, "lr": None, "params": None, "loss": "iou"}
    search_space = {"norm": (1e-4, 5e-4, 5e-3, 5e-2), "all": (5e-6, 3e-5, 1e-4)}
    reach = 0.01
    needs_source = False
    passes_per_step = 3
    differentiates = "nothing"

    def loss(self, scene: Scene, logits: Tensor) -> Tensor:
        _, second, consistent, confident = self.views(scene, logits)
        return scene.mask_loss(second, scene.task.one_hot(second), keep=consistent | confident)

    def views(self, scene: Scene, logits: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The logits of both views, where they agree, and where the second is sure."""
        task, draws = scene.task, scene.random(3 + logits.ndim - 2)
        zoom = partial(zoomed, area=0.25 + 0.25 * draws[0], position=draws[3:])
        first = zoom(logits)
        second = scene.predict(jittered(scene.image, draws[1], draws[2]), zoom)
        consistent = task.decisions(first) == task.decisions(second)
        return first, second, consistent, task.confidence(second.detach()) > _CONFIDENT
