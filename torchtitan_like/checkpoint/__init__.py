"""Save, commit, verify, restore and retire checkpoints. docs/checkpoints.md gives the format and the guarantees."""

from torchtitan_like.checkpoint.checkpointer import Checkpointer
from torchtitan_like.checkpoint.reader import SavedCheckpoint, open_checkpoint
from torchtitan_like.checkpoint.run_folder import RunFolder
from torchtitan_like.checkpoint.stored_run import stored_run_of
from torchtitan_like.checkpoint.stored_settings import apply_stored_run

__all__ = ["Checkpointer", "RunFolder", "SavedCheckpoint", "apply_stored_run", "open_checkpoint", "stored_run_of"]
