"""Single-image test-time adaptation for any PyTorch segmenter: `model = TTASegmenter(model)`."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sitta_sdk.adapters.preprocess import Preprocess
    from sitta_sdk.engine.method import Method
    from sitta_sdk.engine.scene import Scene
    from sitta_sdk.engine.settings import Report
    from sitta_sdk.evaluation.comparison import compare
    from sitta_sdk.evaluation.pictures import draw
    from sitta_sdk.evaluation.runner import evaluate
    from sitta_sdk.evaluation.tuning import tune
    from sitta_sdk.heads.estimator import IoUEstimator
    from sitta_sdk.heads.refiner import MaskRefiner
    from sitta_sdk.results import Result, Step
    from sitta_sdk.segmenter import TTASegmenter
    from sitta_sdk.training.train import train_iou_estimator, train_refiner

# Names load on first use, so that `sitta --help` does not wait for torch.
_HOMES = {
    "IoUEstimator": "heads.estimator",
    "MaskRefiner": "heads.refiner",
    "Method": "engine.method",
    "Preprocess": "adapters.preprocess",
    "Report": "engine.settings",
    "Result": "results",
    "Scene": "engine.scene",
    "Step": "results",
    "TTASegmenter": "segmenter",
    "compare": "evaluation.comparison",
    "draw": "evaluation.pictures",
    "evaluate": "evaluation.runner",
    "train_iou_estimator": "training.train",
    "train_refiner": "training.train",
    "tune": "evaluation.tuning",
}
__all__ = [
    "IoUEstimator",
    "MaskRefiner",
    "Method",
    "Preprocess",
    "Report",
    "Result",
    "Scene",
    "Step",
    "TTASegmenter",
    "compare",
    "draw",
    "evaluate",
    "train_iou_estimator",
    "train_refiner",
    "tune",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]
