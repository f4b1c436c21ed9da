"""Reading the next image while the model works on this one."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

_Item = TypeVar("_Item")


def prefetched(items: Iterable[_Item]) -> Iterator[_Item]:
    """The same items and errors, in the same order, made one ahead in another thread."""
    boxed = ([item] for item in items)
    with ThreadPoolExecutor(1) as pool:
        coming: Future[list[_Item]] = pool.submit(next, boxed, [])
        while box := coming.result():
            coming = pool.submit(next, boxed, [])
            yield box[0]
