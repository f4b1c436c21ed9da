"""Sharing a dataset among the processes of `torchrun`."""

from __future__ import annotations

import atexit
import functools
import os
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist

_Part = TypeVar("_Part")


@dataclass(frozen=True)
class Shard:
    rank: int = 0
    count: int = 1

    @classmethod
    def of_this_process(cls) -> Shard:
        if dist.is_available() and dist.is_initialized():
            return cls(dist.get_rank(), dist.get_world_size())
        return cls(int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1)))

    def gather(self, part: _Part) -> list[_Part]:
        """Every process's `part`, in every process."""
        if self.count == 1:
            return [part]
        parts = [part] * self.count
        dist.all_gather_object(parts, part, group=_group())
        return parts


@functools.cache
def _group() -> Any:
    # Gloo carries Python objects whatever the device. A process may finish long before another.
    patience = timedelta(days=1)
    if dist.is_initialized():
        return dist.new_group(backend="gloo", timeout=patience)
    dist.init_process_group("gloo", timeout=patience)
    atexit.register(dist.destroy_process_group)
    return None
