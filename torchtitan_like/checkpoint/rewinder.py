"""`Rewinder`: deciding which batches a rollback skips, and making a live run ready to load an earlier state."""

import copy
from typing import Any

from torchtitan_like.callback import TrainState
from torchtitan_like.checkpoint import retention
from torchtitan_like.checkpoint.health import bad_steps_of
from torchtitan_like.checkpoint.rollbacks import Rollback, Rollbacks
from torchtitan_like.config.faults import Faults
from torchtitan_like.console import notice
from torchtitan_like.errors import ConfigError
from torchtitan_like.protocols import TracesSamples
from torchtitan_like.runtime.ranks import Ranks
from torchtitan_like.runtime.store import Location


class Rewinder:
    """Decides and records rollbacks. All ranks call it together."""

    def __init__(self, settings: Faults, root: Location, ranks: Ranks) -> None:
        self.settings, self._root, self._ranks = settings, root, ranks
        self.log = Rollbacks()

    @property
    def has_some_left(self) -> bool:
        return self.log.made < (self.settings.max_rollbacks or 0)

    def begin(self, trainer: TrainState) -> None:
        """Read the rollbacks before anything is restored. A spare resolved its config earlier, and may lack some."""
        if self.settings.max_rollbacks:
            if not isinstance(trainer.dataloader, TracesSamples):
                raise ConfigError("faults.max_rollbacks needs the default dataloader, to skip batches; set it to 0")
            self._unstepped = copy.deepcopy((trainer.lr_schedulers.state_dict(), [g["lr"] for g in _groups(trainer)]))
        self.log = self._ranks.first(lambda: Rollbacks.of(trainer.config))
        self._skip_batches(trainer)

    def rollback_step(self, trainer: TrainState) -> int | None:
        """Return the last step that a rollback would keep. It follows from the losses, not from what is saved."""
        if not self.has_some_left:
            return None
        earlier = [rollback.first_step - 1 for rollback in self.log.rollbacks if not rollback.inherited]
        return max(0, bad_steps_of(trainer).losses.calm_step - self.settings.rise_steps, *earlier)

    def decide(self, trainer: TrainState, why: str) -> bool:
        """Record a rollback and return True, if one is possible. After a kill, the restart then makes it too."""
        healthy, loader = self._ranks.first(lambda: list(retention.healthy_steps(self._root))), trainer.dataloader
        if (last_kept := self.rollback_step(trainer)) is None or not healthy or not isinstance(loader, TracesSamples):
            return False
        step, last_kept = trainer.step, max(last_kept, min(healthy))
        batches = loader.latest_batches(step - last_kept)
        self.log.rollbacks.append(Rollback(at_step=step, why=why, first_step=last_kept + 1, batches=batches))
        self._ranks.first(lambda: self.log.write(self._root))
        notice(
            f"step {step}: {why}. Rollback {self.log.made} of {self.settings.max_rollbacks}: "
            f"going back, and skipping the batches that steps {last_kept + 1} to {step} took."
        )
        self._skip_batches(trainer)
        for optimizer in trainer.optimizers:
            optimizer.state.clear()
        state, rates = copy.deepcopy(self._unstepped)  # Restoring steps a spec's own scheduler up from its start.
        trainer.lr_schedulers.load_state_dict(state)
        for group, rate in zip(_groups(trainer), rates, strict=True):
            group["lr"] = rate
        return True

    def _skip_batches(self, trainer: TrainState) -> None:
        self.log.apply(trainer.stored_config)
        if self.log.apply(trainer.config) and isinstance(trainer.dataloader, TracesSamples):
            trainer.dataloader.skip(trainer.config.data.skip_steps)


def _groups(trainer: TrainState) -> list[dict[str, Any]]:
    return [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
