"""An experiment's results as the paper's tables, and what they say of the paper's claims."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from published import METRICS
from stages import PAPER_METHODS

from sitta_sdk.evaluation.tables import table


def paper_tables(result: Mapping[str, Any], published: Mapping[str, Any] | None = None) -> str:
    """Tables 1 or 3, 2 or 4, and 6. A published value stands in brackets beside its measurement."""

    def cell(value: float | None, part: str, key: Any) -> str:
        known = published[part].get(key) if published else None
        return ("-" if value is None else f"{value:.2f}") + (f" ({known:.2f})" if known else "")

    tuning, testing = published["numbers"] if published else ("1 and 3", "2 and 4")
    source = result["source"]
    rows = [
        [
            *(name, row.get("lr") and f"{row['lr']:g}", row.get("steps")),
            *(cell(row["miou_image"], "setups", name), row["miou"]),
            *(f"{row[key] - source[key]:+.2f}" for key in source),
        ]
        for name, row in ({"none": source} | dict(sorted(result["setups"].items()))).items()
    ]
    header = ["setup", "lr", "steps", "mIoU per image", "mIoU", "gain per image", "gain"]
    parts = [f"Table {tuning}: the search on {result['images']} images\n{table(header, rows)}"]
    for name, test in result["tests"].items():
        rows = [
            [key, *(cell(own[key], "tests", (name, key, m)) for m, own in test["metrics"].items())]
            for key in METRICS
        ]
        title = f"Table {testing}: {name}, {test['images']} images"
        parts.append(f"{title}\n{table(['', *test['metrics']], rows)}")
    rows = [
        [name, cell(row["miou_image"], "refiner_targets", name), row["miou"]]
        for name, row in result["refiner_targets"].items()
    ]
    if rows:
        parts.append(f"Table 6\n{table(['refiner trained on', 'mIoU per image', 'mIoU'], rows)}")
    return "\n\n".join(parts)


def paper_gains(result: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Each image's gain by each of the paper's methods, and by an oracle that picks among them."""
    source = np.array(result["per_image"]["source"], float)
    adapted = result["per_image"]["adapted"].items()
    gains = {name: np.array(row, float) - source for name, row in adapted if name in PAPER_METHODS}
    return gains | {"oracle": np.max(list(gains.values()), axis=0)}


def claims(result: Mapping[str, Any]) -> dict[str, str]:
    """The paper's four claims, each with the evidence from the tuning set."""
    scores = {name: row["miou_image"] for name, row in result["setups"].items()}
    wins = [scores[name] > scores[name[:-3] + "ce"] for name in scores if name.endswith("iou")]
    gains = {name: np.nanmean(row) for name, row in paper_gains(result).items()}
    oracle = gains.pop("oracle")
    ranked = sorted(gains, key=gains.__getitem__, reverse=True)
    own = [row[ranked[0]][1] - row[ranked[0]][0] for row in result["conditions"].values()]

    def verdict(holds: bool, evidence: str) -> str:
        return f"{'yes' if holds else 'no'}: {evidence}"

    return {
        "IoU beats cross-entropy": verdict(
            sum(wins) > len(wins) / 2, f"in {sum(wins)} of {len(wins)} pairs"
        ),
        "`pl` and `ref` lead": verdict(
            set(ranked[:2]) == {"pl", "ref"},
            ", ".join(f"`{n}` {gains[n]:+.1f}" for n in ranked[:3]),
        ),
        "The best settings depend on the shift": verdict(
            np.mean(own) > 1, f"{np.mean(own):.1f} points more error reduction"
        ),
        "An oracle beats every method": verdict(
            oracle > gains[ranked[0]] + 0.3, f"{oracle:+.1f} against {gains[ranked[0]]:+.1f}"
        ),
    }
