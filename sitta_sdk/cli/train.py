"""`sitta train`."""

import shutil
from pathlib import Path
from typing import Annotated

from typer import Option, echo

import sitta_sdk
from sitta_sdk.cli.data import DataOptions
from sitta_sdk.cli.models import ModelOptions
from sitta_sdk.cli.plumbing import listed

_WORK = ".sitta-training"


def train(
    model: ModelOptions,
    data: DataOptions,
    out: Annotated[Path, Option(help="The folder for the head.")],
    kind: Annotated[
        str | None, Option(help="refiner or estimator; that of --head, or else refiner.")
    ] = None,
    head: Annotated[str | None, Option(help="A head to fine-tune: name, folder or repo.")] = None,
    attack_steps: Annotated[int, Option(help="Masks from an attack, for each image.")] = 5,
    corruptions: Annotated[int, Option(help="Masks from corruptions, for each image.")] = 0,
    epochs: int = 10,
    batch_size: int = 8,
    lr: float = 1e-3,
    crop: Annotated[str | None, Option(help="HEIGHT,WIDTH of the training windows.")] = None,
) -> None:
    """Train a head for a model. Masks are optional, and a killed run goes on when repeated."""
    # Imported late, so that --help need not wait for torch.
    from sitta_sdk.heads.base import kind_of

    kind = kind or (head and kind_of(head)) or "refiner"
    trainers = {"refiner": "train_refiner", "estimator": "train_iou_estimator"}
    if kind not in trainers:
        raise ValueError(f"Unknown --kind {kind!r}. Choose refiner or estimator.")
    if (out / "config.json").exists():
        raise FileExistsError(f"{out} holds a model already. Choose another --out, or delete it.")
    images = data.load(labels_needed=False)
    segmenter, _ = model.load()
    trained = getattr(sitta_sdk, trainers[kind])(
        segmenter,
        images,
        head=head,
        attack_steps=attack_steps,
        corruptions=corruptions,
        epochs=epochs,
        batch_size=batch_size,
        lr=lr,
        seed=model.seed or 0,
        folder=out / _WORK,
        **data.scoring(),
        **{"crop": tuple(listed(crop, int, "--crop"))} if crop else {},
    )
    trained.save_pretrained(out)
    shutil.rmtree(out / _WORK)
    best = min(epoch["validation"] for epoch in trained.history)
    method = "ref" if kind == "refiner" else "diou"
    echo(f"Best validation loss {best:.4f}. Use the head with --method {method} --head {out}")
