"""Write the trained "voc-cnn" model as hub/segmenter-demo: python benchmarks/package_demo.py"""

from __future__ import annotations

from dataclasses import asdict

import source_models
from safetensors.torch import save_file

from sitta_sdk.adapters.zoo import DESCRIPTION_FILE, DESCRIPTION_VERSION
from sitta_sdk.evaluation.datasets.classes import VOC_NAMES
from sitta_sdk.files import write_json

FOLDER = source_models.HUB / "segmenter-demo"

if __name__ == "__main__":
    segmenter = source_models.load("voc-cnn")
    model = segmenter.wrapped
    write_json(FOLDER / "config.json", model.config | {"_model_class": type(model).__name__})
    write_json(
        FOLDER / DESCRIPTION_FILE,
        {
            "format_version": DESCRIPTION_VERSION,
            "preprocess": asdict(segmenter.options.preprocess),
            "class_names": VOC_NAMES,
        },
    )
    # Kernels are nearly all of the size. Tiny BatchNorm variances would not survive fp16.
    weights = {name: t.half() if t.ndim > 1 else t for name, t in model.state_dict().items()}
    save_file(weights, FOLDER / "model.safetensors")
