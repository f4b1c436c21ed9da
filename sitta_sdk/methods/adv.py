"""Invariance to an adversarial change of the image (the paper's appendix B.3)."""

import torch
from torch import Tensor

from sitta_sdk.engine.method import Method
from sitta_sdk.engine.scene import Scene
from sitta_sdk.losses import cross_entropy_loss, kl_divergence
from sitta_sdk.tasks import Task

_UNLIKELY = 0.4
_SHARE_OF_RANGE = 1 / 255


def inverted_mask(task: Task, logits: Tensor) -> Tensor:
    """Every class that the prediction finds unlikely."""
    return (task.probabilities(logits.detach()) < _UNLIKELY).to(logits.dtype)


class AdversarialInvariance(Method):
    name = "adv"
    defaults = {"steps": 2, "lr": None, "params": None}
    search_space = {"norm": (1e-8, 1e-7), "all": (1e-8, 1e-7)}
    reach = 0.002
    passes_per_step = 4
    differentiates = "image"

    def loss(self, scene: Scene, logits: Tensor) -> Tensor:
        image, task = scene.image, scene.task
        attack = cross_entropy_loss(task, logits, inverted_mask(task, logits))
        gradient = None
        if attack.requires_grad:
            # Scaled like a sum over pixels: the mean's gradient would underflow in fp16.
            attack = attack * min(logits[0, 0].numel(), 1024)
            (gradient,) = torch.autograd.grad(attack, image, retain_graph=True, allow_unused=True)
        if gradient is None:
            raise ValueError(
                'No gradient reaches the image, which "adv" attacks: it holds integers, or the '
                "model runs under `no_grad`. Pass floating-point images, or use another method."
            )
        with torch.no_grad():
            epsilon = _SHARE_OF_RANGE * (image.amax() - image.amin())
            attacked = scene.predict(image - epsilon * gradient.sign())
        return kl_divergence(task, attacked, logits)
