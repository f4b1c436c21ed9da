"""`sitta evaluate` and `sitta tune`."""

from pathlib import Path
from typing import Annotated

from typer import Option, echo

import sitta_sdk
from sitta_sdk.cli.data import DataOptions
from sitta_sdk.cli.models import MethodOptions, ModelOptions
from sitta_sdk.cli.plumbing import listed

_Corruptions = Annotated[str | None, Option(help="Names with commas, all, or none.")]
_Severities = Annotated[str, Option(help="Of the corruptions, from 1 to 5.")]
_Records = Annotated[
    Path | None, Option(help="A folder for a record of each image; a rerun goes on from it.")
]


def evaluate(
    model: ModelOptions,
    method: MethodOptions,
    data: DataOptions,
    corruptions: _Corruptions = "none",
    severities: _Severities = "1,3,5",
    records: _Records = None,
    json: Annotated[Path | None, Option(help="Write the results to this file too.")] = None,
) -> None:
    """Measure a model before and after adaptation. Under torchrun, processes share the work."""
    from sitta_sdk.evaluation.shards import Shard

    dataset = data.load()
    segmenter, class_names = model.load(**method.given())
    report = sitta_sdk.evaluate(
        segmenter,
        dataset,
        corruptions=_corruption_names(corruptions),
        severities=listed(severities, int, "--severities"),
        records=records,
        class_names=class_names,
        **data.scoring(),
    )
    if Shard.of_this_process().rank == 0:
        echo(report)
        if json:
            report.save(json)


def tune(
    model: ModelOptions,
    data: DataOptions,
    out: Annotated[Path, Option(help="The folder for the best settings and trials.json.")],
    methods: Annotated[str | None, Option(help="Names with commas; all by default.")] = None,
    metric: Annotated[str, Option(help="miou_image, miou, dice and so on.")] = "miou_image",
    search: Annotated[str, Option(help="halving, or the full grid.")] = "halving",
    budget: Annotated[int, Option(help="The most images that a candidate is judged on.")] = 1200,
    steps: Annotated[int, Option(help="The most gradient steps.")] = 10,
    corruptions: _Corruptions = None,
    severities: _Severities = "1,3,5",
    records: _Records = None,
) -> None:
    """Find the best method and settings on corrupted copies of labelled source images."""
    dataset = data.load()
    segmenter, _ = model.load()
    # Better to fail before the search than to lose its result.
    out.mkdir(parents=True, exist_ok=True)
    tuned = sitta_sdk.tune(
        segmenter,
        dataset,
        methods=listed(methods, str, "--methods") or None,
        metric=metric,
        search=search,
        budget=budget,
        steps=steps,
        corruptions=_corruption_names(corruptions),
        severities=listed(severities, int, "--severities"),
        records=records,
        **data.scoring(),
    )
    echo(tuned.trials)
    # Functions cannot be saved, but the factory that brought them will bring them again.
    code = [
        name
        for name in ("preprocess", "select")
        if callable(value := getattr(tuned.options, name))
        and type(value) is not sitta_sdk.Preprocess
    ]
    tuned.with_options(**dict.fromkeys(code)).save_settings(out)
    tuned.trials.save(out / "trials.json")
    echo(f"\nSaved the first row's settings. Use them with --settings {out}")


def _corruption_names(text: str | None) -> list[str]:
    from sitta_sdk.evaluation.corruptions import CORRUPTIONS, TUNING_CORRUPTIONS

    sets = {None: TUNING_CORRUPTIONS, "all": CORRUPTIONS, "none": ()}
    return list(sets[text]) if text in sets else listed(text, str, "--corruptions")
