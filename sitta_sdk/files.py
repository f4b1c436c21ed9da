"""Writing files so that a kill leaves the old one or the new one, and reading versioned JSON."""

from __future__ import annotations

import contextlib
import json
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeAlias

PathLike: TypeAlias = "str | os.PathLike[str]"


@contextlib.contextmanager
def atomic(path: PathLike) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` only if the block succeeds."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".partial-{uuid.uuid4().hex[:8]}{path.suffix}")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: PathLike, content: Any) -> None:
    text = json.dumps(content, indent=1, ensure_ascii=False, allow_nan=False)
    with atomic(path) as partial:
        partial.write_text(text + "\n", encoding="utf-8")


def read_json(path: PathLike) -> Any:
    try:
        return json.loads(Path(path).read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}. Mend it or write it anew.") from None


def check_version(content: Any, newest: int, origin: PathLike) -> dict[str, Any]:
    """The fields of a stored object beside its version, if this release can read that version."""
    version = content.get("format_version") if isinstance(content, dict) else None
    if not isinstance(version, int):
        raise ValueError(f"{origin} has no format_version, so sitta-sdk did not write it.")
    if version > newest:
        raise ValueError(
            f"{origin} has format version {version}, and this release reads up to {newest}. "
            "Upgrade sitta-sdk."
        )
    return {name: value for name, value in content.items() if name != "format_version"}
