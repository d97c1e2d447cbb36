"""How a launch begins when it has no steps to resume: from another run's state, or not at all."""

from torchtitan_like.callback import TrainState
from torchtitan_like.checkpoint import catalog, changes, resume
from torchtitan_like.checkpoint.manifest import SavedState
from torchtitan_like.checkpoint.reader import SavedCheckpoint
from torchtitan_like.checkpoint.stored_run import stored_run_of
from torchtitan_like.config import to_dict
from torchtitan_like.console import notice
from torchtitan_like.errors import ConfigError, RunError
from torchtitan_like.runtime.ranks import Ranks


def announce_resume(saved: SavedCheckpoint, trainer: TrainState) -> None:
    notice(f"Resumed from {saved.location}.")
    another = changes.another_run(trainer.config)
    if saved.step >= trainer.config.training.steps:
        extend = f"Extend it with --training.steps {2 * saved.step or 100}, or start"
        advice = "Its last checkpoint has only weights; start" if saved.run.weights_only else extend
        notice(f"{trainer.run_folder.location} has already run {saved.step} steps. {advice} {another}.")


def require_one_date(trainer: TrainState, ranks: Ranks) -> None:
    """Refuse a first launch whose hosts are on either side of midnight, if the chat template prints dates."""
    date = stored_run_of(trainer.config).record.date
    prints_date = "strftime_now" in str(getattr(trainer.tokenizer, "settings", ""))
    if prints_date and ranks.anywhere([date != ranks.first(lambda: date)])[0]:
        raise RunError("the ranks differ on the date, which the chat template prints; give all hosts the same TZ")


def stay_finished(trainer: TrainState, step: int, ranks: Ranks) -> None:
    """Train nothing in a run that has finished without a checkpoint, and refuse to extend or change it."""
    text = (
        f"{trainer.run_folder.location} has already run {step} steps, and has no checkpoint of the last. "
        "Start another run with --job.dump_folder NEW_FOLDER, or delete this one"
    )
    if trainer.config.training.steps > step:
        raise ConfigError(text)
    folder, now = trainer.run_folder.location, SavedState(step=step, config=to_dict(trainer.stored_config))
    if stored := ranks.first(lambda: catalog.stored_config(folder)):
        changes.refuse_changes_to_finished(SavedState(step=step, config=stored), now, trainer.config)
    trainer.step = step
    notice(f"{text}.")


def load_initial(trainer: TrainState, ranks: Ranks) -> set[str]:
    """Load the checkpoint at `checkpoint.initial_load_path`, and return the names of the weights that it gave."""
    settings = trainer.config.checkpoint
    if settings.initial_load_path is None and not settings.initial_load_model_only:
        raise ConfigError("checkpoint.initial_load_model_only = false needs checkpoint.initial_load_path")
    if settings.initial_load_path is None or settings.initial_load_in_hf:
        return set()
    if folder := ranks.first(lambda: catalog.torchtitan_checkpoint(settings.initial_load_path or "")):
        from torchtitan_like.checkpoint.from_torchtitan import TorchtitanStart

        return TorchtitanStart(trainer, folder, ranks).load()
    from torchtitan_like.checkpoint.restore import Restorer

    saved = resume.choose_initial(settings.initial_load_path, ranks)
    restorer = Restorer(trainer, saved, ranks, is_own=False)
    if settings.initial_load_model_only:
        notice(f"Starting from the weights of {saved.location}.")
        return restorer.weights()
    if saved.step >= trainer.config.training.steps:
        raise ConfigError(
            f"training.steps = {trainer.config.training.steps} leaves nothing to train: a branch goes on counting "
            f"from step {saved.step} of {saved.location}; raise it"
        )
    notice(f"Branching from {saved.location}.")
    return restorer.everything()
