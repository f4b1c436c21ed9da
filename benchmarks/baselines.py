"""Two peers of the default, written with the public `Method` protocol."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sitta_sdk import Method, Scene


def probabilities_of(scene: Scene, image: Tensor, scale: float, flip: bool) -> Tensor:
    size = (
        [max(1, round(side * scale / 8)) * 8 for side in scene.size] if scale != 1 else scene.size
    )
    axes = [-1] * flip
    logits = scene.predict(
        image, lambda x: F.interpolate(x, size, mode="bilinear", antialias=True).flip(axes)
    )
    return scene.task.probabilities(F.interpolate(logits.flip(axes), scene.size, mode="bilinear"))


@dataclass
class FlipAndScale(Method):
    """Plain test-time augmentation: the mean probabilities over scales and flips."""

    name = "flip-and-scale"
    defaults = {}

    scales: tuple[float, ...]

    def prepare(self, scene: Scene) -> Tensor:
        views = [
            probabilities_of(scene, scene.image, scale, flip)
            for scale in self.scales
            for flip in (False, True)
        ]
        logits = scene.task.logits(torch.stack(views).mean(0), like=scene.source)
        return F.interpolate(logits, scene.raw_source.shape[2:], mode="bilinear")


@dataclass
class SelfAdaptation(Method):
    """After Bahmani et al. (TMLR 2023), with the mixed statistics held fixed through the steps.

    `share` of the image's statistics goes into every BatchNorm layer. The steps learn the sure
    pixels of the mean over three scales of the plain, the flipped and the grey image.
    """

    name = "self-adaptation"
    defaults = {"steps": 10, "lr": 0.05, "params": None, "loss": "ce"}

    share: float

    def prepare(self, scene: Scene) -> None:
        layers = [each for each in scene.model.modules() if isinstance(each, nn.BatchNorm2d)]
        hooks = [layer.register_forward_pre_hook(self._mix) for layer in layers]
        scene.predict(scene.image)
        for hook in hooks:
            hook.remove()
        grey = scene.image.mean(1, keepdim=True).expand_as(scene.image)
        views = [
            probabilities_of(scene, image, scale, flip)
            for scale in (0.5, 0.75, 1)
            for image, flip in ((scene.image, False), (scene.image, True), (grey, False))
        ]
        logits = scene.task.logits(torch.stack(views).mean(0), like=scene.source)
        target, confidence = scene.task.one_hot(logits), scene.task.confidence(logits)
        tops = (target * confidence).amax((2, 3), keepdim=True)
        scene.kept["target"] = target
        scene.kept["keep"] = confidence > 0.7 * (target * tops).amax(1, keepdim=True)

    def loss(self, scene: Scene, logits: Tensor) -> Tensor:
        return scene.mask_loss(logits, scene.kept["target"], scene.kept["keep"])

    def _mix(self, layer: nn.BatchNorm2d, inputs: tuple[Tensor]) -> None:
        features = inputs[0].float()
        mean = features.mean((0, 2, 3))
        variance = (features - mean[:, None, None]).square().mean((0, 2, 3))
        layer.running_mean = layer.running_mean.lerp(mean, self.share)
        layer.running_var = layer.running_var.lerp(variance, self.share)
