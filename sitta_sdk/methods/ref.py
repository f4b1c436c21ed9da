"""Mask refinement (the paper's equation 3): learn the refiner's version of the prediction."""

import torch
from torch import Tensor

from sitta_sdk.engine.scene import Scene
from sitta_sdk.methods.with_head import MethodWithHead


class MaskRefinement(MethodWithHead):
    name = "ref"
    head_class = "MaskRefiner"
    defaults = {"steps": 5, "lr": None, "params": None, "loss": "iou", "head": "refiner-universal"}
    search_space = {"norm": (5e-4, 2e-3, 1e-2), "all": (5e-5, 5e-4, 5e-3)}
    reach = 0.06
    needs_source = False

    def reach_on(self, scene: Scene) -> Tensor:
        """The IoU loss pulls even at a mask that the refiner leaves alone, and swells thin ones.

        So a step goes no further than the share of pixels that the refiner would change.
        """
        refined = self._refined(scene, scene.source)
        changed = scene.task.decisions(refined) != scene.task.decisions(scene.source)
        return changed.float().mean().clamp(1e-3, self.reach)

    def loss(self, scene: Scene, logits: Tensor) -> Tensor:
        # As in the paper, the IoU loss takes the soft mask and cross-entropy the hard one.
        read = scene.task.probabilities if scene.settings.loss == "iou" else scene.task.one_hot
        return scene.mask_loss(logits, read(self._refined(scene, logits)))

    def _refined(self, scene: Scene, logits: Tensor) -> Tensor:
        with torch.no_grad(), scene.lowered():
            head = self.private_head(scene, logits)
            return self.unmapped(head.forward(self.maps(scene, logits)), logits)
