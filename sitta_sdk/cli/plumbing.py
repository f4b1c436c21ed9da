"""Groups of options that commands share, and errors without tracebacks."""

import dataclasses
import functools
import inspect
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import typer

_Item = TypeVar("_Item")


def command(function: Callable[..., None]) -> Callable[..., None]:
    """Show the fields of a command's dataclass parameters as options of its own."""
    own = inspect.signature(function).parameters
    groups: dict[str, Any] = {
        n: p.annotation for n, p in own.items() if dataclasses.is_dataclass(p.annotation)
    }
    fields = {name: inspect.signature(group).parameters for name, group in groups.items()}

    @functools.wraps(function)
    def run(**values: Any) -> None:
        _ask_for_huge_pages()
        for name, group in groups.items():
            values[name] = group(**{field: values.pop(field) for field in fields[name]})
        try:
            function(**values)
        except (ValueError, TypeError, OSError, ImportError) as error:
            if os.environ.get("SITTA_TRACEBACK"):
                raise
            typer.echo(f"Error: {error}", err=True)
            raise typer.Exit(1) from error

    flat = [
        each.replace(kind=inspect.Parameter.KEYWORD_ONLY)
        for name, parameter in own.items()
        for each in (fields[name].values() if name in fields else [parameter])
    ]
    run.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    run.__annotations__ = {each.name: each.annotation for each in flat}
    return run


def _ask_for_huge_pages() -> None:
    """Page faults are most of the cost of a large tensor. torch reads this before its first one."""
    # On a kernel without them, torch would warn.
    if Path("/sys/kernel/mm/transparent_hugepage").exists():
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def listed(text: str | None, kind: Callable[[str], _Item], option: str) -> list[_Item]:
    """The items of a comma-separated option."""
    try:
        return [kind(item.strip()) for item in (text or "").split(",") if item.strip()]
    except ValueError:
        raise ValueError(f"{option} takes numbers separated by commas, not {text!r}.") from None
