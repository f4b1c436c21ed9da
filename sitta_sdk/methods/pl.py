"""Pseudo-labelling (the paper's appendix B.2): learn the current prediction's own mask."""

from torch import Tensor

from sitta_sdk.engine.method import Method
from sitta_sdk.engine.scene import Scene


class PseudoLabelling(Method):
    name = "pl"
    defaults = {"steps": 6, "lr": None, "params": None, "loss": "iou"}
    search_space = {"norm": (5e-4, 5e-3, 5e-2, 5e-1), "all": (5e-6, 5e-5, 5e-4)}
    reach = 0.04
    needs_source = False

    def loss(self, scene: Scene, logits: Tensor) -> Tensor:
        return scene.mask_loss(logits, scene.task.one_hot(logits))
