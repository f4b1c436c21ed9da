"""A wrapper's options as a folder: settings.json and any head, without the model's weights."""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from sitta_sdk.adapters.preprocess import Preprocess
from sitta_sdk.files import PathLike, check_version, read_json, write_json
from sitta_sdk.options import Options

FORMAT_VERSION = 1
_FILE = "settings.json"
_HEAD_FOLDER = "head"
_SAVEABLE = {
    "method": "the name of a built-in method",
    "select": "an index or a key",
    "preprocess": "a Preprocess",
}


def save_options(options: Options, folder: PathLike) -> None:
    stored = {}
    for name, value in vars(options).items():
        if isinstance(value, Preprocess):
            value = asdict(value)
        elif name == "head" and value is not None:
            value = _HEAD_FOLDER
        elif name in _SAVEABLE and not isinstance(value, (str, int, type(None))):
            raise ValueError(
                f"`{name}` is Python code ({type(value).__name__}), which cannot be saved. Use "
                f"{_SAVEABLE[name]}, or save without it and pass it to `from_settings`."
            )
        if value is not None:
            stored[name] = value.item() if isinstance(value, np.generic) else value
    if options.head is not None:
        options.head.save_pretrained(Path(folder) / _HEAD_FOLDER)
    write_json(Path(folder) / _FILE, {"format_version": FORMAT_VERSION, "options": stored})


def load_options(folder: PathLike) -> dict[str, Any]:
    path = Path(folder) / _FILE
    if not path.is_file():
        raise FileNotFoundError(f"{path} does not exist. Give a folder that `save_settings` wrote.")
    options = check_version(read_json(path), FORMAT_VERSION, path).get("options")
    known = vars(Options()).keys()
    if not isinstance(options, dict) or options.keys() - known:
        raise ValueError(f'{path} must hold "options" with keys from: {", ".join(known)}.')
    if options.get("preprocess") is not None:
        options["preprocess"] = Preprocess(**options["preprocess"])
    if options.get("head") is not None:
        options["head"] = Path(folder) / options["head"]
    return options
