"""Deep IoU (the paper's section 4): raise a frozen estimator's opinion of the prediction."""

from torch import Tensor

from sitta_sdk.engine.scene import Scene
from sitta_sdk.methods.with_head import MethodWithHead


class DeepIoU(MethodWithHead):
    name = "diou"
    head_class = "IoUEstimator"
    defaults = {"steps": 4, "lr": None, "params": None, "head": "diou-universal"}
    search_space = {"norm": (1e-3, 1e-2, 5e-2), "all": (1e-3, 5e-3)}
    reach = 0.01
    needs_source = False

    def loss(self, scene: Scene, logits: Tensor) -> Tensor:
        maps = self.maps(scene, logits)
        with scene.lowered():
            return self.private_head(scene, logits).loss(maps).mean()
