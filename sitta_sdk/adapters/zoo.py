"""Loading a model from a short description, such as "torchvision:fcn_resnet50"."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import io
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from sitta_sdk.adapters.preprocess import Preprocess
from sitta_sdk.bundled import bundled_models
from sitta_sdk.extras import require
from sitta_sdk.files import check_version, read_json

# Beside an smp model's own files, this one states its preprocessing and class names.
DESCRIPTION_FILE = "segmenter.json"
DESCRIPTION_VERSION = 1


@dataclass(frozen=True)
class LoadedModel:
    model: nn.Module
    preprocess: Callable[[Any], Tensor] | None = None
    class_names: Sequence[str] | None = None


def load_model(description: str) -> LoadedModel:
    """Load torchvision:NAME, smp:REPO_OR_FOLDER, transformers:REPO_OR_FOLDER or FILE.py:FACTORY.

    A factory may also be package.module:factory. No remote code or unrestricted pickle is run.
    """
    library, _, name = description.partition(":")
    if library in _LOADERS and name:
        return _LOADERS[library](name)
    place, _, factory = description.rpartition(":")
    if not place or not factory.isidentifier():
        raise ValueError(
            f"{description!r} names no model. Write torchvision:NAME, smp:REPO_OR_FOLDER, "
            "transformers:REPO_OR_FOLDER, file.py:factory or package.module:factory."
        )
    return _from_factory(place, factory)


def _from_torchvision(name: str) -> LoadedModel:
    from torchvision import models

    names = models.list_models(models.segmentation)
    if name not in names:
        raise ValueError(f"torchvision has no segmenter {name!r}. Choose from: {', '.join(names)}.")
    weights = models.get_model_weights(name).DEFAULT
    recipe = weights.transforms()
    preprocess = Preprocess(recipe.resize_size[0], recipe.mean, recipe.std)
    return LoadedModel(
        models.get_model(name, weights=weights), preprocess, weights.meta["categories"]
    )


def _from_smp(name: str) -> LoadedModel:
    import segmentation_models_pytorch as smp
    from huggingface_hub import snapshot_download

    folder = _local_folder(name) or bundled_models().get(name)
    folder = folder or Path(snapshot_download(name, allow_patterns=["*.json", "*.safetensors"]))
    with contextlib.redirect_stdout(io.StringIO()):
        # Otherwise smp downloads the encoder's ImageNet weights, only to overwrite them.
        model = smp.from_pretrained(str(folder), encoder_weights=None)
    if (path := folder / DESCRIPTION_FILE).exists():
        stated = check_version(read_json(path), DESCRIPTION_VERSION, path)
        return LoadedModel(model, Preprocess(**stated["preprocess"]), stated.get("class_names"))
    if (path := folder / "albumentations_config_eval.json").exists():
        return LoadedModel(model, _from_albumentations(read_json(path)))
    encoder = smp.encoders.get_preprocessing_params(model.config["encoder_name"])
    order = encoder["input_space"].lower()
    scale = encoder["input_range"][1] / 255
    return LoadedModel(model, Preprocess(None, encoder["mean"], encoder["std"], scale, order))


def _from_albumentations(stored: dict[str, Any]) -> Preprocess | None:
    """The evaluation transform that smp's published models come with."""
    steps = {step["__class_fullname__"]: step for step in stored["transform"]["transforms"]}
    normalise = steps.get("Normalize")
    if normalise is None or normalise.get("normalization", "standard") != "standard":
        return None
    size = None
    if "Resize" in steps:
        size = steps["Resize"]["height"], steps["Resize"]["width"]
    elif "SmallestMaxSize" in steps:
        size = steps["SmallestMaxSize"]["max_size"]
    return Preprocess(size, normalise["mean"], normalise["std"], 1 / normalise["max_pixel_value"])


def _from_transformers(name: str) -> LoadedModel:
    transformers = require("transformers", "transformers")
    _local_folder(name)
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    is_dense = type(config) in transformers.MODEL_FOR_SEMANTIC_SEGMENTATION_MAPPING
    loader = "AutoModelForSemanticSegmentation" if is_dense else "AutoModelForUniversalSegmentation"
    model, loading = getattr(transformers, loader).from_pretrained(
        name, trust_remote_code=False, output_loading_info=True
    )
    if loading["missing_keys"]:
        raise ValueError(
            f"{name} lacks weights such as {min(loading['missing_keys'])}, which would be random. "
            "Give a model that was trained for segmentation."
        )
    processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    size = dict(processor.size) if processor.do_resize else {}
    normalises = getattr(processor, "do_normalize", False)
    preprocess = Preprocess(
        (size["height"], size["width"]) if size.get("height") else size.get("shortest_edge"),
        processor.image_mean if normalises else 0,
        processor.image_std if normalises else 1,
        scale=processor.rescale_factor if processor.do_rescale else 1,
        channel_order="bgr" if getattr(processor, "do_flip_channel_order", False) else "rgb",
    )
    return LoadedModel(model, preprocess, [label for _, label in sorted(config.id2label.items())])


def _local_folder(name: str) -> Path | None:
    """The folder of that name, or None for a name that could be a Hub repo or a bundled model."""
    if Path(name).is_dir():
        return Path(name)
    if name in bundled_models() or re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name):
        return None
    raise FileNotFoundError(f"{name} is neither a folder nor a Hub repo (owner/name). Check it.")


def _from_factory(place: str, name: str) -> LoadedModel:
    is_file = place.endswith(".py")
    if is_file and not Path(place).is_file():
        raise FileNotFoundError(f"{place} does not exist. Check the path before the colon.")
    # As `python file.py` and `python -m` would, so that the factory finds its neighbours.
    sys.path.insert(0, str(Path(place).resolve().parent if is_file else Path.cwd()))
    if is_file:
        spec = importlib.util.spec_from_file_location(f"sitta_factory_{Path(place).stem}", place)
        assert spec is not None and spec.loader is not None
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    else:
        module = importlib.import_module(place)
    factory = getattr(module, name, None)
    model = factory() if callable(factory) and not isinstance(factory, nn.Module) else None
    if not isinstance(model, nn.Module):
        raise ValueError(
            f"{place} needs a function {name}() that returns a loaded model or a TTASegmenter."
        )
    return LoadedModel(model)


_LOADERS = {"torchvision": _from_torchvision, "smp": _from_smp, "transformers": _from_transformers}
