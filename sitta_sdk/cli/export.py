"""`sitta export`."""

from pathlib import Path
from typing import Annotated

from typer import Option, echo

import sitta_sdk
from sitta_sdk.cli.models import MethodOptions, ModelOptions


def export(
    model: ModelOptions,
    method: MethodOptions,
    out: Annotated[Path, Option(help="The ONNX file to write.")],
    example: Annotated[Path | None, Option(help="A typical photo; it fixes the size.")] = None,
    include_preprocessing: Annotated[
        bool, Option(help="From uint8 pixels of any size to a mask.")
    ] = False,
) -> None:
    """Write a self-adapting model as one ONNX file, or a head: give its name, folder or repo."""
    if out.suffix.lower() != ".onnx":
        raise ValueError(f"--out must end in .onnx, and {out} does not. Choose another name.")
    if ":" not in model.model or Path(model.model).is_dir():
        if example or include_preprocessing or method.given() or model != ModelOptions(model.model):
            raise ValueError("A head is exported as it is. Give only its name and --out.")
        from sitta_sdk.heads.base import kind_of

        kind = (
            sitta_sdk.MaskRefiner if kind_of(model.model) == "refiner" else sitta_sdk.IoUEstimator
        )
        kind.from_pretrained(model.model).export_onnx(out)
    elif example is None:
        raise ValueError("A model's graph has a fixed size. Give a typical photo with --example.")
    else:
        segmenter, _ = model.load(**method.given())
        segmenter.export_onnx(out, example, include_preprocessing=include_preprocessing)
    echo(f"Wrote {out} ({out.stat().st_size / 1e6:.1f} MB), checked against onnxruntime.")
