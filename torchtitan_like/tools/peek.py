"""Looking at a config's data without training: preparing it, and decoding any step's batch."""

import itertools
import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from torchtitan_like import engine
from torchtitan_like.checkpoint import apply_stored_run, catalog
from torchtitan_like.config import JobConfig, config_from_dict, load_config, trust
from torchtitan_like.config.load import given_keys
from torchtitan_like.config.overrides import set_key
from torchtitan_like.config.torchtitan import look_up
from torchtitan_like.console import is_speaker, notice, printable
from torchtitan_like.data import open_validation_sets
from torchtitan_like.data.cleaning.clean import would_drop
from torchtitan_like.data.cleaning.protected import protected_text
from torchtitan_like.data.corpus import Corpus
from torchtitan_like.data.loader import Loader
from torchtitan_like.data.opening import OpenSource
from torchtitan_like.data.ordering.plan import find_saved_step
from torchtitan_like.data.resuming import past_changes
from torchtitan_like.engine.auto_settings import length_needs_model
from torchtitan_like.errors import ConfigError
from torchtitan_like.hub.importing import fetch_import
from torchtitan_like.hub.start import resolve_tokenizer
from torchtitan_like.protocols import Batch, DataLoader
from torchtitan_like.runtime.store import Location
from torchtitan_like.step.batches import take_share
from torchtitan_like.step.tasks import open_tasks
from torchtitan_like.train_spec import TrainSpec

_LABELS = {None: "", True: "trained: ", False: "context: "}


@dataclass
class OpenData:
    """The spec's loader as a single data rank has it, which is the whole of every batch."""

    config: JobConfig
    spec: TrainSpec
    tokenizer: Any
    loader: DataLoader


def config_of_run(folder: str, imports: Sequence[str] | None, overrides: Sequence[str]) -> JobConfig | None:
    """What a dump folder has stored, wherever it lies now; None if it is none."""
    if not (tables := catalog.stored_config(Location.at(folder))):
        return None
    keys: tuple[str, ...] = trust.MODEL + trust.SCHEMA + trust.DATA
    if look_up(tables, "data.decontaminate") or "data.decontaminate" in given_keys(overrides):
        keys += trust.TASKS
    trust.StoredConfig(tables, [folder], given_keys(overrides), imports).check(keys)
    set_key(tables, "job.dump_folder", folder)
    set_key(tables, "data.cache_folder", trust.existing_cache(look_up(tables, "data.cache_folder")))
    if imports is not None:
        set_key(tables, "job.imports", list(imports))
    return load_config(tables, overrides)


def open_data(config: JobConfig) -> OpenData:
    spec = engine.find_spec(config)
    apply_stored_run(config, data_ranks=1)
    if length_needs_model(config) or config.plugins:
        config.data = engine.build_unsplit(config, spec).config.data  # A plugin may change how it is read.
    tokenizer = resolve_tokenizer(config, spec)
    config = engine.with_vocabulary(config, engine.resolve_model_args(spec, config, tokenizer))
    loader = spec.build_dataloader_fn(dp_world_size=1, dp_rank=0, tokenizer=tokenizer, job_config=config)
    return OpenData(config, spec, tokenizer, loader)


def prepare(config: JobConfig) -> dict[str, int]:
    """Fill the caches for training, validation and tasks, and return the tokens of each source."""
    data = open_data(config.model_copy(deep=True))
    fetch_import(config)
    if data.tokenizer and config.validation.enable:
        open_tasks(config.validation.tasks, data.tokenizer, config.training.lengths[0])
    if not isinstance(data.loader, Loader):
        notice(f"{config.model.name} has its own dataloader; it was built once, and does its own preparing")
        return {}
    corpus = data.loader.corpus
    _report_cleaning(corpus)
    tokens = {name: _prepared_tokens(corpus, source) for source, name in enumerate(corpus.names)}
    if config.validation.enable:
        sets = open_validation_sets(data.config, data.tokenizer)
        tokens |= {f"{each.name} (validation)": each.samples.tokens for each in sets if hasattr(each.samples, "tokens")}
    return tokens


def _prepared_tokens(corpus: Corpus, source: int) -> int:
    """Of a streamed source it fetches what the run will take, unless the cache has a limit."""
    if source not in corpus.streamed:
        return corpus.opened[source].tokens
    if corpus.config.data.cache_max_gb:
        return corpus.streamed[source].latest.samples.tokens
    order: Any = corpus.orders[source][0]
    return order.prepare(corpus.taken(source, corpus.config.training.steps))


def _report_cleaning(corpus: Corpus) -> None:
    """Say what `dedup` and `data.decontaminate` would drop, where they are off."""
    if not is_speaker():
        return
    protected = None
    with suppress(ConfigError):  # There may be nothing to protect, and other faults are reported elsewhere.
        if corpus.config.validation.enable and not corpus.protected:
            protected = protected_text(corpus.config, corpus.encoder)
    for opened in corpus.opened:
        part = opened if isinstance(opened, OpenSource) else opened.latest
        for remark in would_drop(opened.opener, part.stream, part.split, protected):
            notice(remark)


def open_as_trained(config: JobConfig, as_trained: bool) -> OpenData:
    """With `as_trained`, it refuses any other text than the run's checkpoints say that it read."""
    data = open_data(config)
    saved, is_own = find_saved_step(data.config)
    if as_trained and saved and saved.kept and is_own and isinstance(data.loader, Loader):
        for change, _ in past_changes(saved.state["past"], data.loader.corpus, saved.state["steps"]):
            raise ConfigError(f"the run did not read this data: {change}. To see it all the same, name it with a flag")
    return data


def peek(config: JobConfig, step: int, as_trained: bool = False) -> dict[str, Any]:
    """Return a step's global batch as JSON values, with each sample's documents under `samples`."""
    data, own_step = as_of(open_as_trained(config, as_trained), step)
    inputs, labels = _batch(data, own_step)
    rows = inputs.pop("input").tolist()
    found = {"step": step, "inputs": rows, "labels": labels.tolist()}
    found |= {key: tensor.tolist() for key, tensor in inputs.items() if key != "images"}
    if not isinstance(data.loader, Loader):
        documents = [
            {"start": 0, "text": _text(row, data.tokenizer), "spans": _spans(row, data.tokenizer)} for row in rows
        ]
        return found | {"samples": [{"documents": [document]} for document in documents]}
    corpus, samples = data.loader.corpus, []
    for row, index in zip(rows, corpus.steps.samples(own_step), strict=True):
        source, cut, number = corpus.find(index)
        opened, sample = corpus.opened[source], corpus.sample(index)
        length, tokenizer = len(sample.tokens) - 1, data.tokenizer if opened.decodable else None  # Padding follows.
        # An example's last token is only a label, and the one that teaches the model to stop.
        ids, trained = row[:length], None if sample.trained is None else sample.trained.tolist()
        ids += [] if trained is None else [int(sample.tokens[-1])]
        origins = [origin for origin in cut.origins(number) if origin.start < length]
        documents = []
        for origin, end in zip(origins, [origin.start for origin in origins[1:]] + [len(ids)], strict=True):
            spans, start = [], origin.start
            for image in (image for image in sample.images if origin.start <= image.start < end):
                spans += _spans(ids[start : image.start], tokenizer, trained and trained[start : image.start])
                spans.append(_image_span(image))
                start = image.stop
            spans += _spans(ids[start:end], tokenizer, trained and trained[start:end])
            text = _text(row[origin.start : min(end, length)], tokenizer)
            documents.append({**origin._asdict(), "text": text, "spans": spans})
        samples.append({"index": index, "source": corpus.names[source], "documents": documents})
    return found | {"batch": corpus.steps.batch_number(own_step) + step - own_step, "samples": samples}


def as_of(data: OpenData, step: int) -> tuple[OpenData, int]:
    """The data of the run that took a step, which may be one that this one branches from, and its count of the step."""
    saved, is_own = find_saved_step(data.config)
    while isinstance(data.loader, Loader) and (origin := data.loader.corpus.origin) and step <= origin.step:
        if not origin.state:
            raise ConfigError(f"--step {step} was taken by another loader, before the data started over")
        saved, config = origin._replace(afresh=False), config_from_dict(origin.config, run_code=False)
        config.data.cache_folder = data.config.data.cache_folder
        config = engine.with_vocabulary(config, data.config.model.args)
        corpus = Corpus(config, data.tokenizer, (saved, True))
        loader = Loader(replace(data.loader.dataset, corpus=corpus), num_workers=0, pin_memory=False)
        loader.load_state_dict(saved.state)  # It notices if the files have changed since.
        data = replace(data, config=config, loader=loader)
    if not isinstance(data.loader, Loader):
        restart = saved.step if saved and saved.afresh else 0
        if not restart and is_own and "dataloader" in data.config.checkpoint.exclude_from_loading:
            raise ConfigError("the spec's own loader has started over at some step, and only it knows at which")
    else:  # The data's count of steps may have begun anew when it started over.
        is_continued = saved and saved.kept and data.loader.corpus.origin != saved
        restart = saved.step - saved.state["steps"] if saved and is_continued else 0
    if step <= restart:
        raise ConfigError(
            f"--step {step}: the data started over after step {restart}, and the run keeps nothing earlier"
        )
    return data, step - restart


def _spans(ids: list[int], tokenizer: Any, trained: list[bool] | None = None) -> list[dict[str, Any]]:
    """Each added token as a `token`, and each stretch between them as `text`; `trained` only where not all is."""
    added = {id: spelling for spelling, id in getattr(tokenizer, "added_tokens", {}).items()}
    spans: list[dict[str, Any]] = []
    before: list[int] = []
    flags: list[Any] = trained or [None] * len(ids)
    for (is_added, flag), run in itertools.groupby(zip(ids, flags, strict=True), lambda p: (p[0] in added, p[1])):
        own, mark = [id for id, _ in run], {} if flag is None else {"trained": flag}
        # Decoded alone, a SentencePiece stretch would lose its first space.
        start, whole = _text(before, tokenizer), _text(before + own, tokenizer)
        text = whole.removeprefix(start) if tokenizer and whole.startswith(start) else _text(own, tokenizer)
        spans += [{"token": added[id], **mark} for id in own] if is_added else [{"text": text, **mark}]
        before = own[-1:]
    return spans


def _image_span(image: Any) -> dict[str, Any]:
    """It stands for all the tokens of a `PlacedImage`'s placeholder."""
    entry, place = image.entry, {"start": image.start, "tokens": image.stop - image.start}
    return {"image": entry.name, "width": entry.width, "height": entry.height, **place, "trained": False}


def _shown(span: dict[str, Any]) -> str:
    if "image" not in span:
        return span.get("token") or json.dumps(span["text"], ensure_ascii=False)
    name = json.dumps(span["image"], ensure_ascii=False)
    return f"[image {name}, {span['width']} x {span['height']}, {span['tokens']} tokens]"


def _batch(data: OpenData, step: int) -> Batch:
    if isinstance(data.loader, Loader):
        return data.loader.dataset[step]
    batches, training = iter(data.loader), data.config.training  # Another loader can only be read from its start.
    shares = (take_share(batches, training.batch_size_at(earlier), 1) for earlier in itertools.count(1))
    return next(itertools.islice(shares, step - 1, None))


def _text(ids: list[int], tokenizer: Any) -> str:
    """A negative id is a transform's own mark, such as diffusion's mask, which no tokenizer knows."""
    return tokenizer.decode([id for id in ids if id >= 0]) if tokenizer else " ".join(map(str, ids))


def as_text(found: dict[str, Any]) -> str:
    """`peek`'s result for reading. Text is quoted, so that it can pass neither for a token nor for a line of ours."""
    moved = (
        f" (batch {found['batch']} in data.skip_steps)" if found.get("batch", found["step"]) != found["step"] else ""
    )
    lines = [f"step {found['step']}{moved}: {len(found['inputs'])} samples of {len(found['inputs'][0])} tokens"]
    lines.append("Text is in quotes, and special tokens are not.")
    for row, sample in enumerate(found["samples"], 1):
        lines += ["", f"sample {row}" + (f" from {sample['source']}" if "source" in sample else "")]
        for document in sample["documents"]:
            lines += [f"  {document['path']}:{document['line']}"] if "path" in document else []
            for trained, spans in itertools.groupby(document["spans"], lambda span: span.get("trained")):
                lines.append(f"    {_LABELS[trained]}{' '.join(map(_shown, spans))}")
    return "\n".join(printable(line, keep="") for line in lines)
