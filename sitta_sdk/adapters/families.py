"""What is known about particular libraries, recognised without importing them."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from sitta_sdk.adapters.containers import Route, children
from sitta_sdk.adapters.sizes import rounded_up

# torchvision's key, and that of transformers.
_MAIN_KEYS = (("out",), ("logits",))
_PARALLEL = (nn.DataParallel, nn.parallel.DistributedDataParallel)


def class_names_of(module: nn.Module) -> list[str]:
    """The names of a module's class and its bases, or of the class that it was scripted from."""
    if isinstance(module, torch.jit.ScriptModule):
        return [module.original_name]
    return [cls.__name__ for cls in type(module).__mro__]


def unwrapped(module: nn.Module) -> nn.Module:
    """The model inside `DataParallel`, DDP and `torch.compile`, which are tied to its weights."""
    if isinstance(module, _PARALLEL):
        return unwrapped(module.module)
    if type(module).__name__ == "OptimizedModule":
        return unwrapped(module.get_submodule("_orig_mod"))
    return module


def moves_its_inputs(model: nn.Module) -> bool:
    return isinstance(model, _PARALLEL)


def main_scores(model: nn.Module, candidates: list[Route]) -> Route | None:
    """Which of several score maps is the prediction, where the model's family says so."""
    known = [route for route in candidates if route in _MAIN_KEYS]
    if len(known) == 1:
        return known[0]
    return candidates[-1] if "BasicUNetPlusPlus" in class_names_of(model) else None


def has_queries(output: Any) -> bool:
    return {"class_queries_logits", "masks_queries_logits"} <= children(output).keys()


def query_logits(output: Any) -> Tensor:
    """Class scores of Mask2Former and EoMT, as their processors combine the queries."""
    classes = output.class_queries_logits.float().softmax(-1)[..., :-1]
    masks = output.masks_queries_logits.float().sigmoid()
    return torch.einsum("bqc,bqhw->bchw", classes, masks).clamp_min(1e-30).log()


def drop_auxiliary_head(model: nn.Module, route: Route | None) -> None:
    """Spare a private copy the head that only serves training, in torchvision and transformers."""
    library = type(model).__module__.partition(".")[0]
    name = {"torchvision": "aux_classifier", "transformers": "auxiliary_head"}.get(library)
    if name in model._modules and route in _MAIN_KEYS:
        model._modules[name] = None


def sizes_to_try(model: nn.Module, size: tuple[int, ...]) -> list[tuple[int, ...]]:
    """Input sizes that a model which refused `size` may take: the next multiples, or its own."""
    multiples, fixed = [32, 64], []
    for module in model.modules():
        for holder in (module, getattr(module, "config", None)):
            patch = getattr(holder, "patch_size", None)
            if isinstance(patch, (int, tuple)):
                multiples.append(patch if isinstance(patch, int) else max(patch))
            own = getattr(holder, "img_size", None) or getattr(holder, "image_size", None)
            if isinstance(own, int):
                fixed.append((own,) * len(size))
            elif isinstance(own, (tuple, list)) and len(own) == len(size):
                fixed.append(tuple(own))
    sizes = [rounded_up(size, multiple) for multiple in multiples] + fixed
    return [other for other in dict.fromkeys(sizes) if other != size]
