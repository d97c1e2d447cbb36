"""The teacher with which a shrunk config is checked."""

import os
from pathlib import Path

from torchtitan_like.config import JobConfig
from torchtitan_like.console import notice
from torchtitan_like.engine.teachers import NAMED
from torchtitan_like.launch.spawn import run_ranks
from torchtitan_like.model.args import fields_of
from torchtitan_like.runtime.layouts import Layout
from torchtitan_like.tools.verify.laptop import MAX_PARAMETERS, in_layout, look_at
from torchtitan_like.tools.verify.runs import record


def without_teacher(config: JobConfig) -> JobConfig:
    return (
        config.model_copy(update={"distillation": JobConfig().distillation}) if config.distillation.teacher else config
    )


def with_teacher(small: JobConfig, given: JobConfig, folder: Path) -> JobConfig:
    """Keeps the config's teacher if it is local and small. A teacher cannot be shrunk, so else another stands in."""
    settings = given.distillation.model_copy()
    if settings.teacher and not _is_at_hand(settings.teacher, small, given):
        notice("The teacher is large, remote or absent, so a briefly trained copy of the student stands in for it.")
        folder.mkdir()
        stand_in = in_layout(small, Layout(), folder / "run")
        stand_in.training.seed ^= 2
        run_ranks(1, record, stand_in, folder, device=small.training.device)
        settings.teacher = stand_in.job.dump_folder
    return small.model_copy(update={"distillation": settings})


def _is_at_hand(place: str, small: JobConfig, given: JobConfig) -> bool:
    if not os.path.exists(NAMED.get(place, place)) or small.model.tokenizer != given.model.tokenizer:
        return False
    run = look_at(given)
    size = sum(parameter.numel() for parameter in run.teachers["distill"].unsplit.blueprint.parameters())
    vocabularies = {fields_of(each.model_args).get("vocab_size") for each in (run, look_at(small))}
    return size <= MAX_PARAMETERS and len(vocabularies) == 1
