"""The self-adapting model as one ONNX file."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from onnx import TensorProto, helper
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from sitta_sdk.adapters.call import Call
from sitta_sdk.adapters.preprocess import Preprocess, model_input
from sitta_sdk.adapters.sizes import resize
from sitta_sdk.engine.driver import differentiable
from sitta_sdk.engine.loop import Job
from sitta_sdk.engine.precision import Precision
from sitta_sdk.engine.program import Program
from sitta_sdk.engine.recording import record
from sitta_sdk.engine.replica import snapshot
from sitta_sdk.export.assembly import STATUSES, Assembly, Nodes
from sitta_sdk.export.decompositions import DECOMPOSITIONS
from sitta_sdk.export.graphs import translated, write_checked
from sitta_sdk.files import PathLike
from sitta_sdk.images import Photo, read_pixels
from sitta_sdk.results import Prediction, Result
from sitta_sdk.segmenter import TTASegmenter

_ANY_SIZE = {0: "height", 1: "width"}
_STATUS = helper.make_tensor_value_info("status", TensorProto.INT64, [])
# Of mean probabilities. Steps amplify rounding, so a share of their own effect is allowed too.
_TOLERANCE, _SHARE_OF_EFFECT = 1e-4, 0.2


def export_adaptation(
    segmenter: TTASegmenter, path: PathLike, example: Tensor | Photo, include_preprocessing: bool
) -> None:
    _check_options(segmenter, include_preprocessing)
    model = snapshot(segmenter.wrapped).to("cpu", torch.float32)
    twin = TTASegmenter(model, **vars(replace(segmenter.options, precision="fp32", compile=None)))
    image = _example_image(twin, example)
    method, settings = twin.options.resolve()
    plain = [Precision(None, fast=False)] * 2
    job = Job(model, Call.of((image,), {}), method, settings, "logits", precisions=plain)
    with (
        differentiable(job) as job,
        sdpa_kernel(SDPBackend.MATH),
        torch.autocast("cpu", enabled=False),
    ):
        program = Program(record(job, DECOMPOSITIONS))
        if program.generators:
            raise ValueError(
                f'Method "{method.name}" draws random numbers, which onnxruntime would draw '
                'differently, so it cannot be exported. Choose another, such as "auto" or "pl".'
            )
        (_export_for_pixels if include_preprocessing else _export_for_tensors)(
            twin, program, image, path
        )


def _check_options(segmenter: TTASegmenter, include_preprocessing: bool) -> None:
    options = segmenter.options
    if options.tile is not None:
        raise ValueError("`tile` cannot be exported. Export `with_options(tile=None)`.")
    if options.precision in ("bf16", "fp16"):
        raise ValueError(
            f'precision="{options.precision}" cannot be exported: the graph computes in fp32. '
            'Export `with_options(precision="fp32")`.'
        )
    if include_preprocessing and not isinstance(options.preprocess, Preprocess):
        raise ValueError(
            "`include_preprocessing` needs the wrapper's `preprocess` to be a Preprocess; a "
            "function cannot be exported. Wrap with preprocess=Preprocess(size, mean, std)."
        )


def _example_image(segmenter: TTASegmenter, example: Tensor | Photo) -> Tensor:
    if isinstance(example, Tensor) and example.is_floating_point():
        image = Call.of((example,), {}).images[:1].detach().to("cpu", torch.float32)
    else:
        image = model_input(segmenter.options.preprocess, read_pixels(example))
    if not image.isfinite().all():
        raise ValueError("The example has NaN or infinite pixels. Give an ordinary image.")
    return image.contiguous()


def _export_for_tensors(
    twin: TTASegmenter, program: Program, image: Tensor, path: PathLike
) -> None:
    assembly, size = Assembly(program), image.shape[2:]
    nodes: Nodes = []
    raw, status = assembly.adaptation(nodes, "image")
    blank = _blank_logits(program)
    (logits,) = assembly.inline(
        nodes, translated(_Function(lambda x: resize(x, size)), [blank]), [raw]
    )
    given = helper.make_tensor_value_info("image", TensorProto.FLOAT, image.shape)
    output = helper.make_tensor_value_info("logits", TensorProto.FLOAT, [*blank.shape[:2], *size])

    def check(session: Any) -> None:
        # The second image is shifted, so that it passes any early exit that the first takes.
        noise = torch.randn(image.shape, generator=torch.Generator().manual_seed(0))
        for each in (
            image,
            image.mean() + 0.4 * (image - image.mean()) + 0.2 * image.std() * noise,
        ):
            result = twin.adapt(each)
            answer, code = session.run(None, {"image": each.numpy()})
            found = result.task.probabilities(torch.from_numpy(answer))
            _compare(result, code, found, lambda prediction: prediction.probabilities, _TOLERANCE)

    write_checked(assembly.model(nodes, given, {logits: output, status: _STATUS}), path, check)


def _export_for_pixels(twin: TTASegmenter, program: Program, image: Tensor, path: PathLike) -> None:
    stated, size = twin.options.preprocess, tuple(image.shape[2:])
    assert isinstance(stated, Preprocess)
    if isinstance(stated.size, tuple) and stated.size != size:
        raise ValueError(f"The example's size {size} must be the Preprocess's, {stated.size}.")
    if not isinstance(stated.size, tuple):
        warnings.warn(
            f"The graph resizes every photo to {size}, the example's size, whereas `predict` keeps "
            f"a photo's proportions. With Preprocess(size={size}) both do the same.",
            stacklevel=4,
        )
    preprocess, task = replace(stated, size=size), program.ending.task
    twin = twin.with_options(preprocess=preprocess)
    channels = 3 if image.shape[1] == 1 else image.shape[1]
    pixels = torch.zeros(size[0] + 3, size[1] + 5, channels, dtype=torch.uint8)

    def to_mask(logits: Tensor, photo: Tensor) -> Tensor:
        return task.mask(resize(logits, photo.shape[:2]))[0]

    assembly, blank = Assembly(program), _blank_logits(program)
    nodes: Nodes = []
    before = translated(_Function(preprocess.batch), [pixels], dynamic_shapes=[(_ANY_SIZE,)])
    raw, status = assembly.adaptation(nodes, *assembly.inline(nodes, before, ["image"]))
    after = translated(_Function(to_mask), [blank, pixels], dynamic_shapes=[(None, _ANY_SIZE)])
    output = after.graph.output[0].type.tensor_type
    shape = [*(side.dim_value for side in output.shape.dim[:-2]), *_ANY_SIZE.values()]
    described = helper.make_tensor_value_info("mask", output.elem_type, shape)
    (mask,) = assembly.inline(nodes, after, [raw, "image"])
    given = helper.make_tensor_value_info(
        "image", TensorProto.UINT8, [*_ANY_SIZE.values(), channels]
    )

    def check(session: Any) -> None:
        other = resize(image, [side * 5 // 4 + 1 for side in size])[0].expand(channels, -1, -1)
        unit = (other - other.amin()) / (other.amax() - other.amin()).clamp_min(1e-6)
        photo = (255 * unit).byte().permute(1, 2, 0).contiguous().numpy()
        answer, code = session.run(None, {"image": photo})
        result = twin.predict(photo)
        _compare(result, code, torch.from_numpy(answer), lambda each: each.mask[0], 2e-3)

    write_checked(assembly.model(nodes, given, {mask: described, status: _STATUS}), path, check)


def _compare(
    result: Result,
    code: np.ndarray,
    found: Tensor,
    read: Callable[[Prediction], Tensor],
    least: float,
) -> None:
    def gap(first: Tensor, second: Tensor) -> float:
        return float((first.float() - second.float()).abs().clamp_max(1).mean())

    error, effect = gap(found, read(result)), gap(read(result.source), read(result))
    statuses = STATUSES[int(code)], result.reports[0].status
    if statuses[0] != statuses[1] or not error <= least + _SHARE_OF_EFFECT * effect:
        raise ValueError(
            f"onnxruntime ({statuses[0]}) differs from PyTorch ({statuses[1]}) by {error:.2g} a "
            f"pixel, where adapting changes {effect:.2g}, so no file was written. Give a typical "
            "image as the example, and check that the model is deterministic in eval mode."
        )


def _blank_logits(program: Program) -> Tensor:
    node: Any = program.ending.logits
    return torch.zeros(node.meta["val"].shape)


class _Function(nn.Module):
    def __init__(self, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.function(*inputs)
