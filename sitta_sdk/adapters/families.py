"""What is known about particular libraries, recognised without importing them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from sitta_sdk.adapters.containers import Route, children
from sitta_sdk.adapters.sizes import resize, rounded_up
from sitta_sdk.tasks import logarithm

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


def check_adaptable(model: nn.Module) -> None:
    """Refuse the graphs whose layers have been fused or rounded past adapting."""
    module = unwrapped(model)
    if isinstance(module, torch.jit.ScriptModule) and not hasattr(module, "training"):
        raise ValueError(
            "The model is a frozen TorchScript graph, whose weights and statistics are constants. "
            "Wrap the model from before `torch.jit.freeze` or `optimize_for_inference`."
        )
    if any(".quantized." in type(layer).__module__ for layer in module.modules()):
        raise ValueError(
            "The model is quantised, so neither gradients nor statistics reach its layers. Wrap "
            "the floating-point model from before it was quantised."
        )


def moves_its_inputs(model: nn.Module) -> bool:
    return isinstance(model, _PARALLEL)


def may_checkpoint(model: nn.Module) -> bool:
    """Whether a layer may recompute its activations, as its name or its `forward` suggests.

    The reentrant kind of checkpoint needs an input with gradients, and `backward`.
    """
    kinds: set[type] = {type(each) for each in model.modules()}
    return any(map(_mentions_checkpoints, kinds))


@functools.lru_cache(maxsize=1024)
def _mentions_checkpoints(kind: type) -> bool:
    # transformers checkpoints only in train mode, which a copy is never in.
    if kind.__module__.startswith("transformers."):
        return False
    methods = [each for base in kind.__mro__[:-2] for each in vars(base).values()]
    names = [
        name
        for each in methods
        for name in getattr(getattr(each, "__code__", None), "co_names", ())
    ]
    return "checkpoint" in " ".join([kind.__name__, *names]).lower()


def spreads_a_pooled_map(layer: nn.Module) -> bool:
    """Whether it is DeepLab's branch that enlarges the image's mean, in torchvision or smp."""
    library = type(layer).__module__.partition(".")[0]
    is_known = library in ("torchvision", "segmentation_models_pytorch")
    return is_known and type(layer).__name__ == "ASPPPooling"


def main_scores(model: nn.Module, candidates: list[Route]) -> Route | None:
    """Which of several score maps is the prediction, where the model's family says so."""
    known = [route for route in candidates if route in _MAIN_KEYS]
    if len(known) == 1:
        return known[0]
    return candidates[-1] if "BasicUNetPlusPlus" in class_names_of(model) else None


def has_queries(output: Any) -> bool:
    return {"class_queries_logits", "masks_queries_logits"} <= children(output).keys()


def query_reader(output: Any, image: Tensor) -> Callable[[Any], Tensor]:
    """Class scores at the input's size, as the model's image processor combines its queries."""
    sides = zip(image.shape[2:], output.masks_queries_logits.shape[2:], strict=True)
    strides = [side / own for side, own in sides]

    def read(output: Any) -> Tensor:
        masks, name = output.masks_queries_logits.float(), type(output).__name__
        size = [round(own * stride) for own, stride in zip(masks.shape[2:], strides, strict=True)]
        # Each processor takes the sigmoid at a size of its own, which moves the edges.
        if name.startswith(("Mask2Former", "Eomt")):
            masks = resize(masks, size if name.startswith("Eomt") else (384, 384))
        classes = output.class_queries_logits.float().softmax(-1)[..., :-1]
        return logarithm(resize(torch.einsum("bqc,bqhw->bchw", classes, masks.sigmoid()), size))

    return read


def _auxiliary_head_name(model: nn.Module) -> str:
    """The head that only serves training, in torchvision and transformers."""
    library = type(model).__module__.partition(".")[0]
    return {"torchvision": "aux_classifier", "transformers": "auxiliary_head"}.get(library, "")


def main_layers(model: nn.Module) -> list[nn.Module]:
    """All modules but those of an auxiliary head, which runs in some passes only."""
    auxiliary = f"{_auxiliary_head_name(model)}."
    return [layer for name, layer in model.named_modules() if not name.startswith(auxiliary)]


def drop_auxiliary_head(model: nn.Module, route: Route | None) -> None:
    """Spare a private copy that head."""
    if (name := _auxiliary_head_name(model)) in model._modules and route in _MAIN_KEYS:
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
