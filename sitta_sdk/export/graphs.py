"""From a module to an ONNX graph, and from a graph to a checked file."""

from __future__ import annotations

import contextlib
import logging
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import onnx
import onnx_ir
import onnxruntime
import torch
from onnx_ir.passes import common as passes
from onnxscript.optimizer import fold_constants
from torch import Tensor, nn

from sitta_sdk.files import PathLike, atomic

OPSET = 20
# Protocol buffers hold no more.
_LARGEST_FILE = 2**31 - 1
_UNTRANSLATED = re.compile(r"No ONNX function found for <OpOverload\(op='([^']+)'")


def translated(module: nn.Module, inputs: Sequence[Tensor], **options: Any) -> onnx.ModelProto:
    """`options` are those of `torch.onnx.export`."""
    try:
        with _quiet(), torch.no_grad():
            options |= {"opset_version": OPSET, "optimize": False, "verbose": False}
            program = torch.onnx.export(module, tuple(inputs), dynamo=True, **options)
            assert program is not None
            # The whole optimiser would fold BatchNorm into a second copy of the weights.
            passes.InlinePass()(program.model)
            fold_constants(program.model)
            passes.RemoveUnusedNodesPass()(program.model)
            passes.RemoveUnusedOpsetsPass()(program.model)
    except torch.onnx.OnnxExporterError as error:
        cause: BaseException | None = error
        while cause and not (found := _UNTRANSLATED.search(str(cause))):
            cause = cause.__cause__
        if cause and found:
            raise ValueError(
                f"ONNX has no counterpart of the operator {found[1]}. Replace the layer that uses "
                'it; if it is a gradient, a method without steps such as "auto" does without it.'
            ) from error
        raise
    return program.model_proto


def write_checked(
    model: onnx.ModelProto, path: PathLike, check: Callable[[onnxruntime.InferenceSession], None]
) -> None:
    """Write the file, only if it is valid and `check` raises nothing."""
    graph = onnx_ir.from_proto(model)
    # The metadata holds stack traces, and so paths of this machine.
    passes.ClearMetadataAndDocStringPass()(graph)
    passes.IdentityEliminationPass()(graph)
    passes.RemoveUnusedNodesPass()(graph)
    for value in onnx_ir.convenience.create_value_mapping(graph.graph).values():
        value.metadata_props.clear()
    model = onnx_ir.to_proto(graph)
    if sum(len(each.raw_data) for each in model.graph.initializer) > _LARGEST_FILE:
        raise ValueError(
            "The weights exceed the 2 GB that one ONNX file holds. Use a smaller model."
        )
    content = model.SerializeToString()
    onnx.checker.check_model(content)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    check(onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"]))
    with atomic(path) as partial:
        partial.write_bytes(content)


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The exporter's remarks are about its own insides; the result is checked instead."""
    loggers = [logging.getLogger(name) for name in ("torch.onnx", "onnx_ir", "onnxscript")]
    levels = [logger.level for logger in loggers]
    try:
        for logger in loggers:
            logger.setLevel(logging.ERROR)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)
