"""Where derived files that outlive a run are kept."""

import os
from pathlib import Path


def cache_root() -> Path:
    """`$TORCHTITAN_LIKE_CACHE`, or `torchtitan_like` in the user's cache folder."""
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return Path(os.environ.get("TORCHTITAN_LIKE_CACHE") or user_cache / "torchtitan_like").expanduser()
