"""The paper's methods as a plain PyTorch loop: a deep copy, SGD, and the formulas written out.

It shares no code with the package, which is checked and timed against it.
"""

import copy

import torch
from torch import nn
from torch.nn import functional as F

NORMS = (nn.BatchNorm2d, nn.GroupNorm, nn.LayerNorm)


def logits_of(model, image):
    output = model(image)
    scores = next(iter(output.values())) if isinstance(output, dict) else output
    return F.interpolate(scores, image.shape[2:], mode="bilinear")


def mask_loss(kind, logits, target, keep=None):
    """`target` is probabilities; cross-entropy takes their argmax."""
    keep = torch.ones_like(logits[:, 0]) if keep is None else keep.float()
    if kind == "ce":
        return (
            F.cross_entropy(logits, target.argmax(1), reduction="none") * keep
        ).sum() / keep.sum()
    p, t = logits.softmax(1) * keep[:, None], target * keep[:, None]
    intersection = (p * t).sum((2, 3))
    union = p.sum((2, 3)) + t.sum((2, 3)) - intersection
    return 1 - (intersection / (union + 1)).mean()


def one_hot(logits):
    return F.one_hot(logits.argmax(1), logits.shape[1]).permute(0, 3, 1, 2).float()


def ent(model, image, **_):
    logits = logits_of(model, image)
    return -(logits.softmax(1) * logits.log_softmax(1)).sum(1).mean()


def pl(model, image, loss, **_):
    logits = logits_of(model, image)
    return mask_loss(loss, logits, one_hot(logits))


def adv(model, image, **_):
    attacked = image.clone().requires_grad_()
    logits = logits_of(model, attacked)
    inverted = (logits.softmax(1) < 0.4).float()
    (gradient,) = torch.autograd.grad(-(inverted * logits.log_softmax(1)).sum(1).mean(), attacked)
    with torch.no_grad():
        epsilon = (image.max() - image.min()) / 255
        log_q = logits_of(model, image - epsilon * gradient.sign()).log_softmax(1)
    return (log_q.exp() * (log_q - logits_of(model, image).log_softmax(1))).sum(1).mean()


def jitter(image, choice, strength):
    low, span, factor = image.min(), image.max() - image.min(), 0.75 + strength / 2
    unit = (image - low) / span
    if choice < 0.25:
        unit = unit * factor
    elif choice < 0.5:
        smooth = F.avg_pool2d(F.pad(unit, (1, 1, 1, 1), "replicate"), 3, stride=1)
        unit = smooth + factor * (unit - smooth)
    elif choice < 0.75:
        darkest = unit.amin((2, 3), keepdim=True)
        unit = (unit - darkest) / (unit.amax((2, 3), keepdim=True) - darkest)
    else:
        levels = (unit[0] * 255).round().long()
        shares = [c.flatten().bincount(minlength=256).cumsum(0)[c] / c.numel() for c in levels]
        unit = torch.stack(shares)[None]
    return low + span * unit.clamp(0, 1)


def augco(model, image, loss, generator, **_):
    area, choice, strength, x, y = torch.rand(5, generator=generator)
    side = (0.25 + area / 4).sqrt()
    box = torch.tensor([[[side, 0, (2 * x - 1) * (1 - side)], [0, side, (2 * y - 1) * (1 - side)]]])
    grid = F.affine_grid(box, image.shape, align_corners=False).to(image.device)

    def crop(tensor):
        return F.grid_sample(tensor, grid, padding_mode="border", align_corners=False)

    with torch.no_grad():
        first = crop(logits_of(model, image))
    second = logits_of(model, crop(jitter(image, choice, strength)))
    keep = (first.argmax(1) == second.argmax(1)) | (second.softmax(1).amax(1) > 0.8)
    return mask_loss(loss, second, one_hot(second), keep)


def ref(model, image, loss, head, **_):
    logits = logits_of(model, image)
    with torch.no_grad():
        refined = head(logits.softmax(1)).softmax(1)
    return mask_loss(loss, logits, refined)


def diou(model, image, head, **_):
    return 1 - head(logits_of(model, image).softmax(1)).mean()


OBJECTIVES = {objective.__name__: objective for objective in (ent, pl, adv, augco, ref, diou)}


def adapt(model, image, method, *, lr, steps, params="norm", loss="iou", head=None):
    """The logits after the last step."""
    model = copy.deepcopy(model).eval().requires_grad_(False)
    if params == "norm":
        chosen = [p for m in model.modules() if isinstance(m, NORMS) for p in m.parameters()]
    else:
        prefix = "" if params == "all" else params
        chosen = [p for name, p in model.named_parameters() if name.startswith(prefix)]
    optimiser = torch.optim.SGD([p.requires_grad_() for p in chosen], lr=lr, momentum=0.9)
    generator = torch.Generator().manual_seed(0)
    for _ in range(steps):
        optimiser.zero_grad()
        OBJECTIVES[method](model, image, loss=loss, generator=generator, head=head).backward()
        optimiser.step()
    with torch.no_grad():
        return logits_of(model, image)
