"""Process groups for modules, which must survive copying and pickling."""

from __future__ import annotations

from typing import Any

import torch
from torch import distributed as dist


def get_default_group() -> dist.ProcessGroup | None:
    """Return the default process group, or None if this process runs alone."""
    is_distributed = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
    return dist.group.WORLD if is_distributed else None


class GroupReference:
    """Stands for a process group in a module's state. A copy shares the group, and a pickle stores its identity."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.group: dist.ProcessGroup | None = group
        # The name is None for the default group.
        self.name = None if group is dist.group.WORLD else group.group_name
        self.size = group.size()

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self if self.group is None else self.group

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"group": None}

    def find_group(self) -> dist.ProcessGroup | None:
        """Return the group if this process has it. Groups get their names in the order of their creation."""
        if self.group is not None or not (dist.is_available() and dist.is_initialized()):
            return self.group
        if self.name is None:
            return dist.group.WORLD
        try:
            group = torch._C._distributed_c10d._resolve_process_group(self.name)
        except RuntimeError:
            return None
        return group if group.size() == self.size else None

    def get_group(self) -> dist.ProcessGroup | None:
        """Return the group for a call. The default group of a process that runs alone is None."""
        group = self.find_group()
        if group is None and self.name is not None:
            raise RuntimeError(
                f"this module was saved with a process group of {self.size} ranks that this process has not created; "
                "assign a process group, or None, to its `group`"
            )
        return group
