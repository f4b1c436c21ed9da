"""Per-image results on disk, written as they come, so that a killed run can go on.

A folder holds one JSON-lines file for each process that has written to it. A file's first line
says what the run was; each further line is one record.
"""

from __future__ import annotations

import json
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from sitta_sdk.evaluation.samples import Sample
from sitta_sdk.files import PathLike, check_version

FORMAT_VERSION = 1
_PATTERN = "records-*.jsonl"


class Records:
    """`run` holds all that the results depend on beside the images; other runs are refused."""

    def __init__(self, folder: PathLike, run: dict[str, dict[str, Any]]) -> None:
        self._folder, self._run = Path(folder), json.loads(json.dumps(run))
        self._own = self._folder / _PATTERN.replace("*", uuid.uuid4().hex[:12])
        self._places: dict[tuple[int, str], tuple[Path, int]] = {}
        self._folder.mkdir(parents=True, exist_ok=True)
        for path, offset, line in _lines(self._folder):
            if offset == 0:
                self._check_run(path, line)
            else:
                self._places[line["index"], line["name"]] = path, offset

    def get_or_make(self, sample: Sample, name: str, make: Callable[[], dict]) -> dict[str, Any]:
        """The record of `name` on this sample: the stored one, or a new one that is stored."""
        if (sample.index, name) not in self._places:
            origin = {"index": sample.index, "name": name, "image": sample.about.name}
            origin |= {"corruption": sample.about.corruption, "severity": sample.about.severity}
            return self._append(origin | {"digest": sample.digest} | make())
        path, offset = self._places[sample.index, name]
        with path.open("rb") as file:
            file.seek(offset)
            record = json.loads(file.readline())
        if record["digest"] != sample.digest:
            raise self._refusal(f"data ({sample.about.name} differs)")
        return record

    def _append(self, record: dict[str, Any]) -> dict[str, Any]:
        header = [] if self._own.exists() else [{"format_version": FORMAT_VERSION} | self._run]
        with self._own.open("a", encoding="utf-8") as file:
            file.writelines(json.dumps(line) + "\n" for line in [*header, record])
        return record

    def _check_run(self, path: Path, header: dict[str, Any]) -> None:
        stored = check_version(header, FORMAT_VERSION, path)
        # Only what both runs speak of is compared, so a run may add segmenters to another's.
        differing = [
            topic
            for topic, own in self._run.items()
            if any(stored[topic].get(key, value) != value for key, value in own.items())
        ]
        if differing:
            raise self._refusal(" and ".join(differing))

    def _refusal(self, what: str) -> ValueError:
        return ValueError(
            f"The records in {self._folder} were made with other {what}. "
            "Choose another folder, or delete this one to start again."
        )


def read_records(folder: PathLike) -> Iterator[dict[str, Any]]:
    """Each record in a folder once, in no particular order."""
    seen = set()
    for path, offset, line in _lines(Path(folder)):
        if offset == 0:
            check_version(line, FORMAT_VERSION, path)
        elif (key := (line["index"], line["name"])) not in seen:
            seen.add(key)
            yield line


def _lines(folder: Path) -> Iterator[tuple[Path, int, dict[str, Any]]]:
    for path in sorted(folder.glob(_PATTERN)):
        with path.open("rb") as file:
            offset = 0
            for number, line in enumerate(file, 1):
                # A last line without its end was cut short by a kill; that image is done again.
                if line.endswith(b"\n") and line.strip():
                    try:
                        yield path, offset, json.loads(line)
                    except ValueError:
                        raise ValueError(
                            f"Line {number} of {path} is damaged. Delete that line, and its "
                            "image is done again."
                        ) from None
                offset += len(line)
