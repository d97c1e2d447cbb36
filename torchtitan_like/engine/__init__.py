"""From a config to the objects that the loop uses. The loop, and so an ejected file, takes all its parts from here."""

from torchtitan_like.checkpoint import Checkpointer, RunFolder
from torchtitan_like.engine.build import (
    build_optimizers,
    build_runner,
    build_validator,
    fill_weights,
    follow_weights,
    join,
    try_optimizers,
)
from torchtitan_like.engine.callbacks import build_callbacks
from torchtitan_like.engine.checks import check_loader, check_validation
from torchtitan_like.engine.first_batch import checked_batches
from torchtitan_like.engine.given_dataset import with_dataset
from torchtitan_like.engine.model_args import resolve_model_args, with_vocabulary
from torchtitan_like.engine.provenance import require_pinned
from torchtitan_like.engine.resolved import ResolvedRun, resolve
from torchtitan_like.engine.spare import warm_up
from torchtitan_like.engine.start import import_weights
from torchtitan_like.engine.unsplit import UnsplitModel, apply_plugins, build_blueprint, build_unsplit, find_spec
from torchtitan_like.metrics import build_metrics_processor
from torchtitan_like.metrics.samples import logs_by_source
from torchtitan_like.optim.state import OptimizerState
from torchtitan_like.parallel.gradients import Gradients
from torchtitan_like.runtime import world
from torchtitan_like.runtime.device import seed_step
from torchtitan_like.runtime.stopwatch import Stopwatch
from torchtitan_like.step.batches import take_share

__all__ = [
    "Checkpointer",
    "Gradients",
    "OptimizerState",
    "ResolvedRun",
    "RunFolder",
    "Stopwatch",
    "UnsplitModel",
    "apply_plugins",
    "build_blueprint",
    "build_callbacks",
    "build_metrics_processor",
    "build_optimizers",
    "build_runner",
    "build_unsplit",
    "build_validator",
    "check_loader",
    "check_validation",
    "checked_batches",
    "fill_weights",
    "find_spec",
    "follow_weights",
    "import_weights",
    "join",
    "logs_by_source",
    "require_pinned",
    "resolve",
    "resolve_model_args",
    "seed_step",
    "take_share",
    "try_optimizers",
    "warm_up",
    "with_dataset",
    "with_vocabulary",
    "world",
]
