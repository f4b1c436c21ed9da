"""Fill the docs' tables from benchmarks/results/: python benchmarks/docs_tables.py

A table stands between `<!-- table: NAME ARGUMENTS -->` and `<!-- end -->`.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import findings
import numpy as np
import results

ROOT = Path(__file__).parents[1]
_BLOCK = re.compile(r"(<!-- table: (.+?) -->\n).*?(<!-- end -->)", re.DOTALL)


def markdown(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)


def _gain(gain: dict[str, Any], intervals: bool = True) -> list[str]:
    form = "{value:+.1f} [{low:+.1f}, {high:+.1f}]" if intervals else "{value:+.1f}"
    return [form.format(**gain[key]) for key in ("miou_image", "miou")]


def _gain_rows(*methods: str) -> list[tuple[str, str, str, dict[str, Any]]]:
    return [
        (model, name, method, row)
        for model, sets in results.load("gains")["models"].items()
        for name, by_method in sets.items()
        for method, row in by_method.items()
        if method.partition(",")[0] in methods
    ]


def gains(*methods: str) -> str:
    header = ["model", "test set", "images", "method", "source", "gain per image"]
    header += ["gain of dataset", "harmed", "worst class", "passes"]
    rows = []
    for model, name, method, row in _gain_rows(*methods):
        before, after = (
            np.array(row[side]["iou_by_class"], float) for side in ("source", "adapted")
        )
        source = "{miou_image:.1f} / {miou:.1f}".format(**row["source"])
        costs = f"{row['harmed']:.0f}%", f"{np.nanmin(after - before):+.1f}", f"{row['passes']:.1f}"
        rows.append(
            [model, name, row["images"], f"`{method}`", source, *_gain(row["gain"]), *costs]
        )
    return markdown(header, rows)


def headline() -> str:
    rows = [
        [model, name, *_gain(row["gain"], intervals=False), f"{row['harmed']:.0f}%"]
        for model, name, _, row in _gain_rows("auto")
    ]
    return markdown(["model", "test set", "mIoU per image", "mIoU of dataset", "harmed"], rows)


def stored(name: str, key: str) -> str:
    """A table that its script has laid out."""
    header, *rows = results.load(name)[key]
    return markdown(header, ([_figure(cell) for cell in row] for row in rows))


def _figure(cell: object) -> object:
    return f"{cell:#.3g}".rstrip(".") if isinstance(cell, float) and cell < 1000 else cell


def machine(name: str) -> str:
    return f"Measured on {results.load(name)['machine']}.\n"


def _measured(name: str) -> dict[str, Any]:
    return {key: value for key, value in results.load(name).items() if key != "machine"}


def stress() -> str:
    return markdown(["case", "outcome"], _measured("stress").items())


def ablation() -> str:
    columns = _measured("ablation")
    rows = [
        [
            part,
            *(
                "{} / {}, {:.0f}%".format(*_gain(own[part]["gain"], False), own[part]["harmed"])
                for own in columns.values()
            ),
        ]
        for part in next(iter(columns.values()))
    ]
    return markdown(["without", *columns], rows)


def peers() -> str:
    rows = [
        [
            f"{model}: {own['set']}",
            f"`{name}`",
            row["settings"],
            *_gain(row["gain"], False),
            f"{row['harmed']:.0f}%",
            f"{row['cost']:.1f}",
        ]
        for model, own in _measured("peers").items()
        for name, row in own.items()
        if name != "set"
    ]
    header = [
        "sample",
        "method",
        "tuned to",
        "gain per image",
        "gain of dataset",
        "harmed",
        "plain passes",
    ]
    return markdown(header, rows)


def heads_alone(*heads: str) -> str:
    """For refiners, or else for estimators."""
    refiners = heads[0].startswith("refiner")
    rows = []
    for model, sets in results.load("heads")["models"].items():
        for (name, row), head in itertools.product(sets.items(), heads):
            if head in row["gain"]:
                figures = [" / ".join(_gain(row["gain"][head], intervals=False))]
            elif head in row["spearman"]:
                figures = [f"{row['spearman'][key]:.2f}" for key in (head, "entropy")]
            else:
                continue
            rows.append([model, name, row["images"], head, *figures])
    titles = ["gain as post-processing"] if refiners else ["Spearman", "that of mean entropy"]
    return markdown(["model", "test set", "images", "head", *titles], rows)


def head_speed() -> str:
    seconds = results.load("heads")["seconds"]
    rows = [[name, f"{1000 * value:.0f}"] for name, value in seconds.items()]
    return f"{markdown(['head', 'milliseconds'], rows)}\n{machine('heads')}"


def study(name: str) -> str:
    result = results.load(f"study-{name}")
    rows = [
        [
            *(f"`{setup}`", f"{row['lr']:g}", row["steps"]),
            *(f"{row[key] - before:+.1f}" for key, before in result["source"].items()),
        ]
        for setup, row in result["setups"].items()
        if row["lr"]
    ]
    return markdown(["setup", "best rate", "steps", "gain per image", "gain of dataset"], rows)


def claims(*names: str) -> str:
    verdicts = [findings.claims(results.load(f"study-{name}")) for name in names]
    rows = [[claim, *(each[claim] for each in verdicts)] for claim in verdicts[0]]
    return markdown(["claim", *names], rows)


def halving(name: str) -> str:
    titles = {"all": "all methods", "paper": "the paper's methods alone"}
    rows = [
        [titles[key], f"{row['times_cheaper']:.1f}×", f"{row['points_lost']:.2f}"]
        for key, row in results.load(f"study-{name}")["halving"].items()
    ]
    return markdown(["candidates", "fewer passes than the grid", "points below its winner"], rows)


def filled(text: str) -> str:
    def table(block: re.Match[str]) -> str:
        name, *arguments = block[2].split()
        return f"{block[1]}{globals()[name](*arguments)}{block[3]}"

    return _BLOCK.sub(table, text)


def pages() -> list[Path]:
    return [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("hub/*/README.md")]


if __name__ == "__main__":
    for page in pages():
        page.write_text(filled(page.read_text(encoding="utf-8")), encoding="utf-8")
