"""A method of your own: learn to agree with the mirror image."""

import segmentation_models_pytorch as smp
import torch

from sitta_sdk import Method, Scene, TTASegmenter


class MatchTheMirror(Method):
    name = "mirror"
    defaults = {"steps": 3, "lr": None, "params": None, "loss": "ce"}

    def prepare(self, scene: Scene) -> None:
        mirrored = scene.predict(scene.image, warp=lambda x: x.flip(-1)).flip(-1)
        scene.kept["target"] = scene.task.probabilities((scene.source + mirrored) / 2)

    def loss(self, scene: Scene, logits: torch.Tensor) -> torch.Tensor:
        return scene.mask_loss(logits, scene.kept["target"])


model = smp.Unet("resnet18", encoder_weights=None, classes=3)
print(TTASegmenter(model, MatchTheMirror()).adapt(torch.randn(1, 3, 64, 64)).reports[0])
