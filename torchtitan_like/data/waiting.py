"""Waiting for another process."""

from collections.abc import Callable


def wait_until(is_done: Callable[[], bool]) -> None:
    """The pauses grow, so that many waiting ranks do not load a shared disk."""
    if not is_done():
        import tenacity

        pause = tenacity.wait_random_exponential(0.05, max=5, exp_base=1.5)
        tenacity.Retrying(retry=tenacity.retry_if_not_result(bool), wait=pause)(is_done)
