"""`sitta predict`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option, echo

from sitta_sdk.cli.models import MethodOptions, ModelOptions


def predict(
    model: ModelOptions,
    inputs: Annotated[list[str], Argument(help='Files, folders and globs such as "**/*.jpg".')],
    method: MethodOptions,
    out: Annotated[Path, Option(help="The folder for the masks and the report.")],
    overlays: Annotated[bool, Option(help="Also paint each mask over its photo.")] = False,
    probabilities: Annotated[bool, Option(help="Also write (C, H, W) float16 .npy files.")] = False,
    max_pixels: Annotated[int, Option(help="Larger images are refused.", min=1)] = 100_000_000,
) -> None:
    """Write a palette PNG mask for each image. A rerun skips what is done; torchrun shards it."""
    from sitta_sdk.cli.batch import Batch, find_inputs

    files = find_inputs(inputs, out)
    segmenter, _ = model.load(**method.given())
    extras = ["overlays"] * overlays + ["probabilities"] * probabilities
    batch = Batch(segmenter, files, out, extras, max_pixels)
    counts = batch.run(on_error=lambda message: echo(f"Error: {message}", err=True))
    summary = ", ".join(f"{count} {outcome}" for outcome, count in counts.items())
    echo(f"{summary or 'Nothing to do'}. See {batch.report}")
    if counts["failed"]:
        raise Exit(1)
