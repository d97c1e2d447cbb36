"""`[checkpoint]`."""

from pydantic import PositiveInt

from torchtitan_like.config.section import Section, UserPath


class Checkpoint(Section):
    """Saving and resuming."""

    enable: bool = True
    """Save checkpoints, and resume from the newest."""
    folder: UserPath = "checkpoint"
    """A folder under the dump folder, an absolute path or an fsspec URL."""
    interval: PositiveInt = 500
    """Steps between checkpoints. The last step is always saved."""
    initial_load_path: UserPath | None = None
    """A run or checkpoint whose weights start this run."""
    initial_load_in_hf: bool = False
    """`initial_load_path` is a Hugging Face folder or hub id."""
