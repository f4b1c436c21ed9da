"""Entropy minimisation (the paper's appendix B.1)."""

from torch import Tensor

from sitta_sdk.engine.method import Method
from sitta_sdk.engine.scene import Scene
from sitta_sdk.losses import entropy


class EntropyMinimisation(Method):
    name = "ent"
    defaults = {"steps": 4, "lr": None, "params": None}
    search_space = {"norm": (5e-3, 1e-2, 5e-2, 1e-1), "all": (1e-6, 5e-5, 5e-4, 5e-3)}
    reach = 0.01
    needs_source = False

    def loss(self, scene: Scene, logits: Tensor) -> Tensor:
        return entropy(scene.task, logits)
