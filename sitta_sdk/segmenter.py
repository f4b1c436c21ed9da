"""The wrapper: options in, result out."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from sitta_sdk.adapters.call import Call
from sitta_sdk.adapters.containers import join_batch
from sitta_sdk.adapters.families import check_adaptable, moves_its_inputs
from sitta_sdk.adapters.outputs import Select
from sitta_sdk.adapters.preprocess import model_input
from sitta_sdk.engine.driver import Driver
from sitta_sdk.engine.flow import Ending
from sitta_sdk.engine.loop import Job, Wanted
from sitta_sdk.engine.method import Method
from sitta_sdk.engine.parameters import select_parameters
from sitta_sdk.engine.settings import Report
from sitta_sdk.images import read_pixels
from sitta_sdk.options import METHOD_OPTIONS, Options
from sitta_sdk.results import Result, Step
from sitta_sdk.saved_settings import load_options, save_options
from sitta_sdk.tasks import Task

if TYPE_CHECKING:
    from sitta_sdk.files import PathLike
    from sitta_sdk.images import Photo

_CHILD = "wrapped"


class TTASegmenter(nn.Module):
    """A segmenter that adapts itself to each image, with no labels and no memory.

    Call it as you call `model`. Each image is adapted alone, on a private copy, in eval mode;
    `model` is never changed. `None` stands for the method's own default.

    Args:
        model: any PyTorch segmenter of images (B, channels, H, W) or volumes.
        method: "auto", "stats", "none", "ent", "pl", "augco", "adv", "ref", "diou", or a `Method`.
        steps: gradient steps.
        lr: the rate of the paper's SGD. By default a step size is found for each image.
        params: "norm", "all", or patterns for parameter names. By default the norm parameters,
            or all where the model has none.
        loss: "iou" or "ce", where the method has a mask target.
        head: for "ref" and "diou": a head, or anything that `from_pretrained` takes. By default
            the universal one.
        preset: "paper-coco" or "paper-gta5": the published settings, in fp32 and unguarded.
        task: "multiclass" or "multilabel". By default one channel or sigmoid outputs are
            multilabel.
        threshold: the probability over which a label applies, for multilabel; 0.5 by default.
        select: the index or key of the scores in the model's output, or a function for them.
        output: "logits" or "probabilities"; found from the model by default.
        preprocess: a `Preprocess`, or a function from a PIL image to a tensor, for `predict`.
        precision: of the passes after the source's: "auto" (the default; bf16 where it is
            native), "fp32", "bf16" or "fp16".
        guard: whether an image whose steps diverge gets the source prediction; on by default.
        max_passes: a cap on an image's forward and backward passes.
        tile: for large images, the side of the tiles (or one for each axis). The model adapts
            once, and predicts overlapping tiles that are blended.
        compile: for streams of images. The first call takes a snapshot of the weights, and each
            new input size is compiled once. `.to()` and `load_state_dict` renew the snapshot.
        seed: of a private generator that restarts at each image.

    Attributes:
        wrapped: the model.
        options: the options as given.
        trials: the table of the search, on a wrapper that `tune` returned.
    """

    def __init__(
        self,
        model: nn.Module,
        method: str | Method = "auto",
        *,
        steps: int | None = None,
        lr: float | None = None,
        params: str | Sequence[str] | None = None,
        loss: str | None = None,
        head: Any = None,
        preset: str | None = None,
        task: str | None = None,
        threshold: float | None = None,
        select: Select | None = None,
        output: str | None = None,
        preprocess: Callable[[Any], Tensor] | None = None,
        precision: str | None = None,
        guard: bool | None = None,
        max_passes: int | None = None,
        tile: int | Sequence[int] | None = None,
        compile: bool | None = None,
        seed: int = 0,
    ) -> None:
        given = {name: value for name, value in locals().items() if name in vars(Options())}
        super().__init__()
        if not isinstance(model, nn.Module):
            raise TypeError(f"TTASegmenter wraps a torch.nn.Module, not {type(model).__name__}.")
        if isinstance(model, TTASegmenter):
            raise ValueError("The model is already wrapped. Use `with_options` to change it.")
        self.options = Options(**given)
        self._method, self._settings = self.options.resolve()
        if head is not None:
            # Loaded once, and the same whatever later becomes of its folder.
            self.options = replace(self.options, head=vars(self._method)["head"])
        if self._method.name != "none":
            check_adaptable(model)
        self._method.check(model)
        if self._settings.steps:
            select_parameters(model, self._settings.params)
        self._driver = Driver(compiles=bool(compile))
        self._warned: set[str] = set()
        self.trials: Any = None
        self.wrapped, self.training = model, getattr(model, "training", False)
        self.register_load_state_dict_pre_hook(_address_the_model)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """The model's own output, detached, with the adapted scores in place of the main ones."""
        outputs = []
        for ending, report in self._adapt_each(Call.of(args, kwargs), "output", None):
            fault = report.fault
            if fault and fault not in self._warned:
                self._warned.add(fault)
                warnings.warn(
                    f"An image got the source prediction, because {report.reason}. This "
                    "is said once; `adapt(...).reports` tells it for every image.",
                    RuntimeWarning,
                    stacklevel=4,
                )
            outputs.append(ending.output)
        return join_batch(outputs)

    def adapt(
        self,
        *args: Any,
        on_step: Callable[[Step], None] | None = None,
        keep_source: bool = True,
        **kwargs: Any,
    ) -> Result:
        """Adapt to each image, given the model's own arguments, and return a `Result`.

        `on_step` is handed each image's prediction after each update. With `keep_source=False`
        the result has no `source`, which saves a pass where the method itself needs none.
        """
        call = Call.of(args, kwargs)
        return self._result(call, tuple(call.images.shape[2:]), on_step, keep_source)

    def predict(
        self,
        photo: Photo,
        *,
        on_step: Callable[[Step], None] | None = None,
        keep_source: bool = True,
    ) -> Result:
        """Adapt to a path, PIL image or uint8 array (H, W, channels); a result at its size."""
        pixels = read_pixels(photo)
        image = self.as_model_input(model_input(self.options.preprocess, pixels))
        return self._result(Call.of((image,), {}), pixels.shape[:2], on_step, keep_source)

    def as_model_input(self, images: Tensor) -> Tensor:
        """Move a tensor to the model's device and, if it is floating point, to its dtype."""
        tensors = itertools.chain(self.wrapped.parameters(), self.wrapped.buffers())
        like = next((tensor for tensor in tensors if tensor.is_floating_point()), images)
        return images.to(like) if images.is_floating_point() else images.to(like.device)

    def with_options(self, **changes: Any) -> TTASegmenter:
        """Another wrapper of the same model. A new `method` drops the old one's own options."""
        dropped = dict.fromkeys((*METHOD_OPTIONS, "preset")) if "method" in changes else {}
        options: dict[str, Any] = vars(self.options) | dropped | changes
        return TTASegmenter(self.wrapped, **options)

    def save_settings(self, folder: PathLike) -> None:
        """Write the options and the head, but not the model's weights, for `from_settings`."""
        save_options(self.options, folder)

    @classmethod
    def from_settings(cls, model: nn.Module, folder: PathLike, **options: Any) -> TTASegmenter:
        """Wrap `model` with saved options; keyword arguments add to them or replace them."""
        return cls(model, **load_options(folder) | options)

    def export_onnx(
        self, path: PathLike, example: Tensor | Photo, *, include_preprocessing: bool = False
    ) -> None:
        """Write the whole adaptation as one ONNX graph in fp32, checked against onnxruntime.

        `example` is a batch (B, channels, *spatial) or a photo, and fixes the size. The input is
        "image" (1, channels, *spatial). The outputs are "logits" (1, C, *spatial) and "status":
        0 adapted, 1 unchanged, 2 fallback. With `include_preprocessing`, "image" is uint8 pixels
        (H, W, channels) of any size, and "mask" (H, W) stands in place of "logits".
        """
        from sitta_sdk.export.adaptation import export_adaptation

        export_adaptation(self, path, example, include_preprocessing)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """The model's own, so that checkpoints load with or without the wrapper."""
        return self.wrapped.state_dict(*args, **kwargs)

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        self._driver.forget()
        return self.wrapped.load_state_dict(state_dict, *args, **kwargs)

    def extra_repr(self) -> str:
        given = vars(self.options).items()
        shown = {name: getattr(value, "config", value) for name, value in given}
        return ", ".join(f"{name}={value!r}" for name, value in shown.items() if value is not None)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            # `copy` and `pickle` look for their special methods on a wrapper that is still empty.
            if name == _CHILD or name.startswith("__"):
                raise
        return getattr(self.wrapped, name)

    def _result(
        self,
        call: Call,
        size: tuple[int, ...],
        on_step: Callable[[Step], None] | None,
        keep_source: bool,
    ) -> Result:
        def hand_out(index: int, step: int, logits: Tensor, task: Task) -> None:
            assert on_step is not None
            on_step(Step(logits, size, task, index, step))

        wants: Wanted = "source" if keep_source else "logits"
        each_image = self._adapt_each(call, wants, hand_out if on_step else None)
        endings, reports = zip(*each_image, strict=True)
        # A spoilt image cannot show what kind of scores the model gives.
        soundest = max(endings, key=lambda each: (not each.fault, each.fault == "diverged"))
        logits = join_batch([each.logits for each in endings])
        source = join_batch([each.source_logits for each in endings]) if keep_source else None
        return Result(logits, size, soundest.task, source, list(reports))

    def _adapt_each(
        self, call: Call, wants: Wanted, on_step: Callable[..., None] | None
    ) -> Iterator[tuple[Ending, Report]]:
        if moves_its_inputs(self.wrapped):
            call = call.map(lambda tensor: tensor.to(next(self.parameters()).device))
        for index in range(len(call.images)):
            hand_out = partial(on_step, index) if on_step else None
            one = call.one_image(index)
            yield self._driver.run(
                Job(self.wrapped, one, self._method, self._settings, wants, hand_out)
            )

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self._driver.forget()
        return super()._apply(*args, **kwargs)


def wrap(model: nn.Module) -> TTASegmenter:
    """A configured wrapper as it is, or a bare model with the defaults."""
    return model if isinstance(model, TTASegmenter) else TTASegmenter(model)


def _address_the_model(wrapper: Any, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Let a parent module load the keys that `state_dict` gave it."""
    wrapper._driver.forget()
    for key in [key for key in state if key.startswith(prefix)]:
        state[f"{prefix}{_CHILD}.{key[len(prefix) :]}"] = state.pop(key)
