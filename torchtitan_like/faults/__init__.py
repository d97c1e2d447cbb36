"""What keeps a run sound and stoppable: skipping bad steps, stopping on a signal or the clock, and ending hangs."""

from torchtitan_like.callback import Callback
from torchtitan_like.config import JobConfig
from torchtitan_like.faults.bad_steps import BadSteps
from torchtitan_like.faults.stopping import Stopping
from torchtitan_like.faults.watchdog import Watchdog


def build_fault_callbacks(config: JobConfig) -> list[Callback]:
    return [Watchdog(config.comm), Stopping(config.training.max_minutes), BadSteps(config.faults)]
