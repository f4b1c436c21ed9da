"""A model's predictions for one image, made worse on purpose."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from sitta_sdk.engine.guard import change, sketch
from sitta_sdk.engine.method import Method
from sitta_sdk.engine.scene import Scene
from sitta_sdk.evaluation.corruptions import CORRUPTIONS, corrupt
from sitta_sdk.evaluation.samples import run_image
from sitta_sdk.methods.adv import attack_direction
from sitta_sdk.segmenter import TTASegmenter

# How far the attack's last mask should lie from the clean one, where 1 is nothing in common.
_FINAL_DAMAGE = 0.6
_FIRST_STRIDE = 0.25 / 255


@dataclass
class _Attack(Method):
    """PGD toward the inverted mask, run as a method for the private copy and the fast path.

    No one strength suits two models, so each stride is corrected by the damage of the last.
    """

    name = "attack"
    defaults = {}

    count: int
    masks: list[Tensor] = field(default_factory=list)

    def prepare(self, scene: Scene) -> Tensor:
        self.masks.clear()
        image, clean = scene.image, sketch(scene.source)
        low, high = image.aminmax()
        stride, damage = _FIRST_STRIDE * (high - low), 0.0
        for step in range(self.count + 1):
            with torch.set_grad_enabled(step < self.count):
                logits = scene.predict(image := image.detach().requires_grad_())
                direction = attack_direction(scene, image, logits) if step < self.count else 0
            scene.differentiated.clear()
            if step:
                self.masks.append(logits.detach())
                before, damage = damage, float(change(scene.task, clean, sketch(logits)))
                wanted = _FINAL_DAMAGE * (step + 1) / self.count - damage
                stride = stride * np.clip(wanted / max(damage - before, 1e-3), 0.25, 4)
            image = (image + stride * direction).clamp(low, high)
        return scene.raw_source


def attacked(segmenter: TTASegmenter, image: np.ndarray | Tensor, steps: int) -> list[Tensor]:
    """The logits after each step of an attack, at the size of the model's input."""
    attack = _Attack(steps)
    run_image(segmenter.with_options(method=attack, max_passes=None), image)
    return attack.masks


def corrupted(
    segmenter: TTASegmenter, image: np.ndarray | Tensor, count: int, random: np.random.Generator
) -> list[Tensor]:
    """The logits for that many corruptions of different kinds, at random severities."""
    if isinstance(image, Tensor):
        raise ValueError(
            "Float tensors that are ready for the model cannot be corrupted. Give pixels and a "
            "`preprocess`, or degrade by the attack alone."
        )
    source = segmenter.with_options(method="none")
    names = np.resize(random.permutation(CORRUPTIONS), count).tolist()
    copies = (corrupt(image, name, int(random.integers(1, 6))) for name in names)
    return [source.predict(copy).raw_logits for copy in copies]
