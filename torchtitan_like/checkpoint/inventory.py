"""What a checkpoint folder holds, for the `checkpoints` command. It changes nothing, so the run may be live."""

from collections.abc import Iterator
from typing import NamedTuple

from torchtitan_like.checkpoint import catalog
from torchtitan_like.checkpoint.manifest import DamagedError
from torchtitan_like.checkpoint.reader import SavedCheckpoint
from torchtitan_like.errors import ConfigError

_NOT_COMMITTED = {"saving": "unfinished: being saved, or cut short", "deleting": "deleted, or being deleted"}


class Row(NamedTuple):
    name: str
    state: str
    tokens: int | None = None
    size: int = 0
    is_damaged: bool = False


def take_inventory(place: str, check: bool) -> Iterator[Row]:
    """Yield a row for each checkpoint as soon as it is inspected, oldest first."""
    root, one = catalog.locate(place)
    folders = [one] if one else [each for each in catalog.step_folders(root)[::-1] if each.state() != "deleted"]
    aside = [] if one else [Row(name, "set aside") for name in root.names() if name.startswith(catalog.ASIDE)]
    if not folders and not aside:
        raise ConfigError(f"{place} has no checkpoint; looked for step-N folders in {root}")
    return (row for rows in (map(_inspect, folders, [check] * len(folders)), aside) for row in rows)


def _inspect(folder: catalog.StepFolder, check: bool) -> Row:
    name = folder.location.name
    try:
        saved = SavedCheckpoint(folder.location)
        if check:
            saved.verify()
    except DamagedError as error:
        state = folder.state()  # Asked last, because retention may have taken the files meanwhile.
        return Row(name, _NOT_COMMITTED.get(state, f"damaged: {error}"), is_damaged=state == "committed")
    verdict = ("good" if check else "complete") + (", weights only" if saved.run.weights_only else "")
    if (health := saved.run.health).verdict != "healthy":
        verdict = f"{'intact' if check else verdict}, but {health.verdict}: {health.why}"
    elif health.best_step == saved.step:
        verdict += f", val_loss {health.best_loss:.4f}"
    return Row(name, verdict, saved.tokens, saved.manifest.size)
