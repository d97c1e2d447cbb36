"""Files of a model's repository on the Hugging Face hub. One rank of a launch asks, and a later one need not."""

import os
from collections.abc import Collection, Sequence
from pathlib import Path

from torchtitan_like.console import notice
from torchtitan_like.data.listing.once import once_per_launch
from torchtitan_like.errors import ConfigError, RunError
from torchtitan_like.runtime.busy_hub import HubBusy, raise_if_busy
from torchtitan_like.runtime.cache import cache_root
from torchtitan_like.runtime.retry import RetryBudget, status_of, with_retries


def hub_files(repository: str, names: Sequence[str], rare: Collection[str] = ()) -> dict[str, Path]:
    """Fetch those of the files that the repository has. A `ConfigError` holds just the hub's reason.

    A file that the hub cannot be asked for and that is not cached counts as absent, with a notice, only if it is
    `rare`, or the user has chosen to work offline.
    """
    from huggingface_hub import constants

    def ask(retry: bool) -> dict[str, str]:
        with (RetryBudget() if retry else RetryBudget(0)).applied():
            found = with_retries(lambda: {name: _download(repository, name, name in rare) for name in names})
        return {name: path for name, path in found.items() if path}

    key = (constants.ENDPOINT, str(constants.HF_HUB_CACHE), repository, list(names))
    what = f"the cached {names[0]} of {repository}"
    try:
        paths = once_per_launch(cache_root(), what, key, ask, lambda paths: all(map(os.path.exists, paths.values())))
    except HubBusy:
        raise
    except RunError as error:
        raise ConfigError(str(error)) from None
    return {name: Path(path) for name, path in paths.items()}


def _download(repository: str, name: str, is_rare: bool) -> str | None:
    from huggingface_hub import constants, hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    try:
        return str(hf_hub_download(repository, name))
    except LocalEntryNotFoundError as error:  # The hub could not be asked, or a mirror said 404 in its own way.
        if status_of(error.__cause__) == 404 or try_to_load_from_cache(repository, name) is not None:
            return None
        raise_if_busy(error.__cause__, repository)
        if not (is_rare or constants.HF_HUB_OFFLINE) or name in ("tokenizer.json", "config.json"):
            reason = str(error.__cause__ or error).strip().split("\n")[0]
            raise RunError(f"it could not be asked for {name}: {reason}") from None
        notice(f"The hub could not be asked for {Path(name).name} of {repository}, so it is taken to have none.")
    except EntryNotFoundError:
        pass
    except Exception as error:  # The hub's errors and those of its HTTP client share no other base.
        raise_if_busy(error, repository)
        kind = ConfigError if status_of(error) in (401, 403, 404) or isinstance(error, ValueError) else RunError
        raise kind(str(error).strip().split("\n")[0]) from None
    return None
