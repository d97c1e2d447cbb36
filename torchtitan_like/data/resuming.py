"""Going on from a saved step. A resume may not change the batches so far, and a branch takes an order of its own."""

import bisect
import os
from collections.abc import Iterator
from typing import Any

from torchtitan_like.checkpoint.manifest import SavedState
from torchtitan_like.config import JobConfig, config_from_dict, to_dict
from torchtitan_like.data.corpus import Corpus
from torchtitan_like.data.opening import OpenSource, edition_of
from torchtitan_like.data.ordering.history import describe_past, describe_source, files_per_entry
from torchtitan_like.data.ordering.plan import is_our_state
from torchtitan_like.data.ordering.stream import Stream
from torchtitan_like.data.saved_step import SavedStep, origin_in
from torchtitan_like.data.sources import how_read, training_sources
from torchtitan_like.errors import ConfigError

_FIXES = {
    "training.seq_len": "change it for later steps in training.seq_len_schedule",
    "training.global_batch_size": "change it for later steps in training.batch_size_schedule",
    "the sources' shares": "change them for later steps in data.weight_schedule",
    "data.skip_steps": "skip only batches that are still to come",
}
_NEW_RUN = "start a new run in another job.dump_folder (from this one, with checkpoint.initial_load_path)"


def resumed(corpus: Corpus, state: dict[str, Any]) -> Corpus:
    """Return the corpus as of a loader's state. It refuses one whose past the config would change."""
    if not is_our_state(state):
        raise ConfigError("the checkpoint's data position is another loader's; resume with the spec that saved it")
    saved = SavedStep(state["steps"], to_dict(corpus.config), state, afresh=False).in_current_format()
    before, corpus = (corpus, corpus.origin), _opened_for(corpus, saved, is_own=True)
    corpus.follow(origin_in(saved.state))
    check_past(saved.state["past"], corpus, saved.step)
    corpus.recall(saved.state["past"])
    if (corpus, corpus.origin) != before:
        corpus.announce()
    return corpus


def continued(corpus: Corpus, run: SavedState, is_own: bool) -> tuple[Corpus, int]:
    """Return the corpus that goes on from a checkpoint, which may be another run's, and its count of steps."""
    saved = SavedStep.of(run, corpus.config, is_own)
    if saved.state or saved.afresh:
        before, corpus = (corpus, corpus.origin), _opened_for(corpus, saved, is_own)
        begins = follow_saved_step(corpus, saved, is_own)
        if (corpus, corpus.origin) != before:
            corpus.announce()
        if begins:
            return corpus, run.step
    return resumed(corpus, saved.state), saved.state["steps"]


def _opened_for(corpus: Corpus, saved: SavedStep, is_own: bool) -> Corpus:
    """Return the corpus, or a new one if the saved step read its sources in another way.

    That happens where a state comes from elsewhere than the checkpoint that the corpus was opened by.
    """
    if corpus.found[0] and corpus.found[0].kept == saved.kept:
        return corpus
    recorded = saved.kept["past"]["sources"] if saved.kept else {}
    leaves_out_the_same = all(
        recorded[str(number)].get("left_out", "") == opened.left_out
        for number, opened in enumerate(corpus.opened)
        if isinstance(opened, OpenSource) and str(number) in recorded
    )
    if leaves_out_the_same and corpus.edition == edition_of(corpus.config, saved):
        return corpus
    return Corpus(corpus.config, corpus.encoder, (saved, is_own))


def check_past(saved: dict[str, Any], corpus: Corpus, steps: int) -> None:
    for change, fix in past_changes(saved, corpus, steps):
        raise ConfigError(f"resuming would rewrite the data of steps 1 to {steps}: {change}. Put it back, or {fix}")


def past_changes(saved: dict[str, Any], corpus: Corpus, steps: int) -> list[tuple[str, str]]:
    """Return each change with its fix. Data counts by its tokens, so it may move or be renamed."""
    now = describe_past(corpus, steps)
    changes = [
        (f"{key} was {value} and is now {now['settings'].get(key)}", _FIXES.get(key, _NEW_RUN))
        for key, value in saved["settings"].items()
        if now["settings"].get(key) != value
    ]
    of_sources = [
        change
        for number, was in saved["sources"].items()
        if number in now["sources"] and (change := source_change(was, corpus, int(number)))
    ]
    if saved["sources"].keys() != now["sources"].keys():
        before, after = (", ".join(source["name"] for source in past["sources"].values()) for past in (saved, now))
        fix = "add a source at the end of data.sources with weight 0, and raise that in data.weight_schedule"
        of_sources.append((f"the sources were {before} and are now {after}", fix))
    # A changed seed or length also changes what the sources give, and changed sources their shares: name the cause.
    return [change for change in changes if not change[0].startswith("the sources'")] + of_sources + changes


def source_change(was: dict[str, Any], corpus: Corpus, source: int) -> tuple[str, str] | None:
    """Say how a source differs from one that a checkpoint describes, and what to do about it."""
    opened = corpus.opened[source]
    if not isinstance(opened, OpenSource):
        difference = opened.difference(was)
        return (difference, _NEW_RUN) if difference else None
    if "stream" in was:
        return f"{was['name']} was streamed and would now be prepared whole", _NEW_RUN
    if was["fingerprint"] == opened.fingerprint:
        return None
    now, stream = describe_source(corpus, source, 0), opened.stream
    for key, value in now["cleaning"].items():
        if (before := was.get("cleaning", {}).get(key)) != value:
            return f"{key} of {was['name']} was {before!r} and is now {value!r}", _NEW_RUN
    if was["max_tokens"] != now["max_tokens"]:
        return f"max_tokens of {was['name']} was {was['max_tokens']} and is now {now['max_tokens']}", _NEW_RUN
    if was["fraction"] != now["fraction"]:
        change = f"validation.fraction held out {was['fraction']:g} of {was['name']} and would now {now['fraction']:g}"
        return change, "validate on a separate validation.dataset_path" if not was["fraction"] else _NEW_RUN
    if was["tokens"] == now["tokens"] and was.get("samples") != now["samples"]:
        return f"data.document_masking has changed, which packs the chats of {was['name']} another way", _NEW_RUN
    sizes = f"{was['tokens']:,} tokens then, {now['tokens']:,} now"
    return f"the files or the tokenizer of {was['name']} have changed ({_culprit(was, now, stream)}; {sizes})", _NEW_RUN


def _culprit(was: dict[str, Any], now: dict[str, Any], stream: Stream) -> str:
    paths = [part.path for part in stream.parts if part.tokens]
    before, after, size = was.get("files", []), now["files"], files_per_entry(len(paths))
    if before:
        first = next((n for n, pair in enumerate(zip(before, after, strict=False)) if pair[0][1] != pair[1][1]), None)
        first = min(len(before), len(after)) if first is None else first
        if first == len(after) or (size == 1 and len(after) < len(before)):
            return f"{before[first][0]} is gone" if first < len(before) else "the held-out part differs"
        paths = paths[first * size : (first + 1) * size]
        if size == 1:
            return f"{paths[0]} {'is new' if len(after) > len(before) else 'differs'}"
    newest = max(paths, key=lambda path: os.stat(path).st_ctime_ns if os.path.exists(path) else 0, default="none")
    return f"look at {newest} and the files beside it"


def follow_saved_step(corpus: Corpus, saved: SavedStep, is_own: bool) -> bool:
    """Return whether a new order begins there. A branch that would have had the same batches keeps the old one."""
    if not saved.afresh and corpus.origin != saved:
        corpus.follow(origin_in(saved.state))
        corpus.recall(saved.state["past"])
        # If the data's count of steps is behind the run's, a schedule would change the length at another step.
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
    """Refuse a source whose tokens have changed, since the branch cannot tell which of them were seen."""
    followed = [was["how"] for was in corpus.earlier if was]
    for number, source in enumerate(corpus.sources.values()):
        for was in origin.sources() if not corpus.earlier[number] else ():
            if was["how"] == how_read(source) and was["how"] not in followed:
                change, _ = source_change(was, corpus, number) or ("two sources have the same text", "")
                raise ConfigError(
                    f"the branch cannot tell which text is unseen: {change}. Put it back and give new files as another "
                    "source, or start the data over with --checkpoint.exclude_from_loading dataloader"
                )


def stage_remarks(corpus: Corpus) -> Iterator[str]:
    """Say where a run of stages or a branch repeats text, and what a branch goes on with."""
    for source in range(len(corpus.names)):
        yield from _repeat_remarks(corpus, source)
    yield from _branch_remarks(corpus)


def _branch_remarks(corpus: Corpus) -> Iterator[str]:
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


def _repeat_remarks(corpus: Corpus, source: int) -> Iterator[str]:
    """Say from which steps on a source has nothing unseen to give."""
    training, timeline, (order, before) = corpus.config.training, corpus.timeline, corpus.orders[source]
    steps = range(timeline.after + 1, training.steps + 1)
    firsts: dict[int, int] = {}
    for count, seq_len in order.exhausted:
        place = bisect.bisect_right(steps, max(0, count - before), key=lambda step: timeline.counts(step)[source])
        if place < len(steps) and training.seq_len_at(steps[place]) == seq_len:
            firsts[steps[place]] = seq_len
    for step, seq_len in firsts.items():
        left = f"has no unseen sample of {seq_len:,} tokens left at step {step}"
        yield f"{corpus.names[source]} {left}, and repeats text from there"
