"""What all users of the cache share: its folder, its keys, and waiting for another process that is filling it."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torchtitan_like.config import JobConfig
from torchtitan_like.runtime.cache import cache_root


def cache_folder(config: JobConfig) -> Path:
    return Path(config.data.cache_folder or cache_root()).absolute()


def digest(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def wait_until(is_done: Callable[[], bool]) -> None:
    """Poll until `is_done`. The pauses grow, so that many waiting ranks do not load a shared disk."""
    if not is_done():
        import tenacity

        pause = tenacity.wait_random_exponential(0.05, max=5, exp_base=1.5)
        tenacity.Retrying(retry=tenacity.retry_if_not_result(bool), wait=pause)(is_done)
