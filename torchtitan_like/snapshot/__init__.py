"""Copies of a project's source, from which a run or a sweep runs whatever is edited afterwards."""

from torchtitan_like.snapshot.run import pin, snapshot_of_run
from torchtitan_like.snapshot.store import Snapshot, take_snapshot

__all__ = ["Snapshot", "pin", "snapshot_of_run", "take_snapshot"]
