"""Where a run's data goes on from a saved step: in the order that it had, or as a branch with an order of its own."""

from collections.abc import Iterator

from torchtitan_like.config import JobConfig, config_from_dict
from torchtitan_like.data.corpus import Corpus
from torchtitan_like.data.ordering.history import describe_source, past_changes, source_change
from torchtitan_like.data.ordering.plan import SavedStep, how_read, origin_in
from torchtitan_like.data.sources import training_sources
from torchtitan_like.errors import ConfigError


def follow_saved_step(corpus: Corpus, saved: SavedStep, is_own: bool) -> bool:
    """Whether a new order begins there. A branch that would have taken the same batches so far keeps the old one."""
    if not saved.afresh and corpus.origin != saved:
        corpus.follow(origin_in(saved.state))
        corpus.recall(saved.state["past"])
        # Release 0.1.0 counted steps anew when the data started over, and would change the length at another one.
        is_behind = saved.state["steps"] != saved.step and bool(corpus.config.training.seq_len_schedule)
        if is_own and is_behind:
            raise ConfigError("training.seq_len_schedule: this run's data has started over; branch from it instead")
        has_new_files = any(source.new_files for source in corpus.streamed.values())
        if is_own or not (
            is_behind or has_new_files or past_changes(saved.state["past"], corpus, saved.state["steps"])
        ):
            return False
        for key, schedule in _overruled(corpus.config, config_from_dict(saved.config, run_code=False), saved.step):
            raise ConfigError(
                f"the branch changes {key}, but {schedule} overrules it by step {saved.step}; change that"
            )
    corpus.follow(saved)
    _refuse_changed_sources(corpus, saved)
    return True


def _overruled(config: JobConfig, parent: JobConfig, step: int) -> Iterator[tuple[str, str]]:
    for key, schedule in (("seq_len", "seq_len_schedule"), ("global_batch_size", "batch_size_schedule")):
        is_overruled = any(change.step <= step for change in getattr(config.training, schedule))
        if is_overruled and getattr(config.training, key) != getattr(parent.training, key):
            yield f"training.{key}", f"training.{schedule}"
    before = training_sources(parent)
    for name, source in training_sources(config).items():
        is_overruled = any(change.step <= step and name in change.weights for change in config.data.weight_schedule)
        if is_overruled and name in before and source.weight != before[name].weight:
            yield f"the weight of {name}", "data.weight_schedule"


def _refuse_changed_sources(corpus: Corpus, origin: SavedStep) -> None:
    """Which parts were seen is known only of the very same tokens."""
    followed = [was["how"] for was in corpus.earlier if was]
    for number, source in enumerate(corpus.sources.values()):
        for was in origin.sources() if not corpus.earlier[number] else ():
            if was["how"] == how_read(source) and was["how"] not in followed:
                change, _ = source_change(was, corpus, number) or ("two sources have the same text", "")
                raise ConfigError(
                    f"the branch cannot tell which text is unseen: {change}. Put it back and give new files as another "
                    "source, or start the data over with --checkpoint.exclude_from_loading dataloader"
                )


def branch_remarks(corpus: Corpus) -> Iterator[str]:
    if (origin := corpus.origin) is None:
        return
    training, step = corpus.config.training, origin.step + 1
    batch = f"From step {step}, with batches of {training.batch_size_at(step)} x {training.seq_len_at(step):,} tokens"
    if origin.afresh:
        yield f"{batch}, the data starts over, and so repeats what the run has seen."
        return
    yield f"{batch}:"
    read = {checksum: was["name"] for was in origin.sources() for _, checksum in was.get("files", ())}
    for number, name in enumerate(corpus.names):
        files = [] if corpus.earlier[number] else describe_source(corpus, number, origin.step).get("files", [])
        shared = [f"{file} in {read[checksum]}" for file, checksum in files if checksum in read]
        if corpus.earlier[number]:
            yield f"  {name} goes on with what the run has not seen"
        else:
            yield f"  {name} is new to the run" + "".join(f", but will repeat {each}" for each in shared[:1])
