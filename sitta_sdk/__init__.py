"""Single-image test-time adaptation for any PyTorch segmenter: `model = TTASegmenter(model)`."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sitta_sdk.adapters.preprocess import Preprocess
    from sitta_sdk.engine.method import Method
    from sitta_sdk.engine.scene import Scene
    from sitta_sdk.engine.settings import Report
    from sitta_sdk.evaluation.comparison import compare
    from sitta_sdk.evaluation.runner import evaluate
    from sitta_sdk.evaluation.tuning import tune
    from sitta_sdk.results import Result, Step
    from sitta_sdk.segmenter import TTASegmenter

# Names load on first use, so that `sitta --help` does not wait for torch.
_HOMES = {
    "Method": "engine.method",
    "Preprocess": "adapters.preprocess",
    "Report": "engine.settings",
    "Result": "results",
    "Scene": "engine.scene",
    "Step": "results",
    "TTASegmenter": "segmenter",
    "compare": "evaluation.comparison",
    "evaluate": "evaluation.runner",
    "tune": "evaluation.tuning",
}
__all__ = [
    "Method",
    "Preprocess",
    "Report",
    "Result",
    "Scene",
    "Step",
    "TTASegmenter",
    "compare",
    "evaluate",
    "tune",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]
