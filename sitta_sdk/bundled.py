"""Where the pretrained models that come with the package are."""

from __future__ import annotations

from pathlib import Path

_PACKAGE = Path(__file__).parent
# A wheel holds them inside the package; a clone holds them beside it.
_HUB = _PACKAGE / "hub" if (_PACKAGE / "hub").is_dir() else _PACKAGE.parent / "hub"


def bundled_models() -> dict[str, Path]:
    return {path.parent.name: path.parent for path in sorted(_HUB.glob("*/config.json"))}
