"""Runs that remember their code: a copy of the source to run from, and a record of where each launch came from."""

from torchtitan_like.snapshot.provenance import Provenance
from torchtitan_like.snapshot.run import pin, require_pinned, snapshot_of_run
from torchtitan_like.snapshot.store import Snapshot, take_snapshot

__all__ = ["Provenance", "Snapshot", "pin", "require_pinned", "snapshot_of_run", "take_snapshot"]
