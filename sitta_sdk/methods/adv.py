"""Invariance to an adversarial change of the image (the paper's appendix B.3)."""

import torch
from torch import Tensor

from sitta_sdk.engine.method import Method
from sitta_sdk.engine.scene import Scene
from sitta_sdk.losses import cross_entropy_loss, kl_divergence

_UNLIKELY = 0.4
_SHARE_OF_RANGE = 1 / 255


def attack_direction(scene: Scene, image: Tensor, logits: Tensor) -> Tensor:
    """The signs of an FGSM step toward the inverted mask: every class that is unlikely."""
    inverted = (scene.task.probabilities(logits.detach()) < _UNLIKELY).to(logits.dtype)
    # Scaled up, since the gradient of a mean over pixels would underflow in fp16.
    loss = 1024 * cross_entropy_loss(scene.task, logits, inverted)
    gradient = None
    if loss.requires_grad:
        (gradient,) = torch.autograd.grad(loss, image, retain_graph=True, allow_unused=True)
    if gradient is None:
        raise ValueError(
            "No gradient reaches the image, so it cannot be attacked: it holds integers, or the "
            "model runs under `no_grad`. Pass floating-point images, or do without the attack."
        )
    return -gradient.sign()


class AdversarialInvariance(Method):
    name = "adv"
    defaults = {"steps": 2, "lr": None, "params": None}
    search_space = {"norm": (1e-8, 1e-7), "all": (1e-8, 1e-7)}
    reach = 0.002
    needs_source = False
    passes_per_step = 4
    differentiates = "image"

    def loss(self, scene: Scene, logits: Tensor) -> Tensor:
        direction = attack_direction(scene, scene.image, logits)
        with torch.no_grad():
            epsilon = _SHARE_OF_RANGE * (scene.image.amax() - scene.image.amin())
            attacked = scene.predict(scene.image + epsilon * direction)
        return kl_divergence(scene.task, attacked, logits)
