"""Which collective a hung rank waits in. Its stack cannot say, because NCCL's calls return before they have run."""

import json
import threading
from contextlib import suppress

import torch

from torchtitan_like.runtime.store import Location, StoreError
from torchtitan_like.runtime.torch_private import flight_record

FOLDER = "collectives"
_SECONDS = 5  # Asking a GPU that is stuck may never return.


def save_collectives(run_folder: Location, rank: int, device: torch.device) -> str:
    """Write torch's record of this rank's last collectives. Returns a line about the oldest that has not ended."""
    lines = []

    def save() -> None:
        entries = json.loads(flight_record(device, as_json=True)).get("entries", [])
        for entry in [entry for entry in entries if not entry["retired"]][:1]:
            lines.append(f"  waits in {entry['profiling_name']} of the group {entry['process_group'][1]}\n")
        with suppress(StoreError):
            (run_folder / FOLDER / f"rank_{rank}").write(flight_record(device, as_json=False))

    thread = threading.Thread(target=save, daemon=True)
    thread.start()
    thread.join(_SECONDS)
    return "".join(lines)
