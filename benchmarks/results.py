"""The current figures: one JSON file for each benchmark, in benchmarks/results/."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import torch

from sitta_sdk.evaluation.tables import plain, table
from sitta_sdk.files import read_json, write_json

FOLDER = Path(os.environ.get("SITTA_RESULTS", Path(__file__).parent / "results"))


def machine() -> str:
    cpu = torch.cpu.get_capabilities()
    bf16 = "with" if cpu.get("avx512_bf16") else "without"
    gpu = f"{torch.cuda.get_device_name()}, " if torch.cuda.is_available() else ""
    cores = f"{torch.get_num_threads()} threads of {cpu['cpu_name']} {bf16} native bf16"
    return f"{gpu}{cores}, torch {torch.__version__.partition('+')[0]}"


def save(name: str, content: dict[str, Any]) -> None:
    write_json(FOLDER / f"{name}.json", _rounded(plain(content | {"machine": machine()})))


def update(name: str, key: str, value: Any) -> None:
    save(name, load(name) | {key: value})


def update_table(name: str, key: str, rows: list[list[Any]]) -> None:
    """Print and store a table whose first row is its header."""
    print(f"{table(rows[0], rows[1:])}\n", flush=True)
    update(name, key, rows)


def load(name: str) -> dict[str, Any]:
    path = FOLDER / f"{name}.json"
    return read_json(path) if path.exists() else {}


def _rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _rounded(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_rounded(item) for item in value]
    return float(f"{value:.5g}") if isinstance(value, float) else value
