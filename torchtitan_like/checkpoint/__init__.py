"""Save, commit, verify, restore and retire checkpoints. docs/checkpoints.md gives the format and the guarantees."""

from torchtitan_like.checkpoint.checkpointer import Checkpointer
from torchtitan_like.checkpoint.past import past_of
from torchtitan_like.checkpoint.reader import SavedCheckpoint, open_checkpoint
from torchtitan_like.checkpoint.run_folder import RunFolder
from torchtitan_like.checkpoint.settle import settle_config

__all__ = ["Checkpointer", "RunFolder", "SavedCheckpoint", "open_checkpoint", "past_of", "settle_config"]
