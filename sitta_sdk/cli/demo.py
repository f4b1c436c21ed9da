"""`sitta demo`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, echo

_LONGEST_SIDE = 640


def demo(
    photo: Annotated[
        Path | None, Argument(help="A photo of people, animals or vehicles; a cat by default.")
    ] = None,
    out: Annotated[Path, Option(help="The picture to write.")] = Path("sitta-demo.png"),
    corruption: Annotated[str, Option(help="Such as fog, frost or clean.")] = "gaussian_noise",
    severity: Annotated[int, Option(help="From 1 to 5.")] = 3,
    method: Annotated[str, Option(help="auto, stats, or one of the paper's.")] = "auto",
) -> None:
    """Corrupt a photo, adapt the bundled segmenter to it, and draw before and after. Offline."""
    from PIL import Image

    from sitta_sdk import TTASegmenter, draw
    from sitta_sdk.adapters.zoo import load_model
    from sitta_sdk.evaluation.corruptions import corrupt
    from sitta_sdk.extras import require
    from sitta_sdk.images import read_pixels

    if photo and out.exists() and out.samefile(photo):
        raise ValueError(f"--out would overwrite the photo {photo}. Choose another file.")
    # scikit-image ships this photo by Stefan van der Walt, which is CC0.
    clean = Image.fromarray(read_pixels(photo or require("skimage.data", "demo").chelsea()))
    clean.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    corrupted = corrupt(clean, corruption, severity)

    loaded = load_model("smp:segmenter-demo")
    segmenter = TTASegmenter(loaded.model, method, preprocess=loaded.preprocess)
    reference = segmenter.with_options(method="none").predict(clean).mask[0]
    result = segmenter.predict(corrupted)

    for name, mask in (("Before", result.source_mask[0]), ("After", result.mask[0])):
        agreement = float((mask == reference).float().mean())
        echo(f"{name} adaptation: {agreement:.0%} of pixels as on the clean photo")
    draw(result, corrupted, out, class_names=loaded.class_names)
    report = result.reports[0]
    echo(f"{method}, {report.passes} passes in {report.seconds:.1f} s: {report.reason}")
    echo(f"Wrote {out}")
