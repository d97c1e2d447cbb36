"""The frozen models that a run's terms name: finding one, checking it against the student, and reading its weights."""

import copy
import hashlib
import os
import re
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import nn

from torchtitan_like.checkpoint import catalog, stored_run_of
from torchtitan_like.checkpoint.copying import copy_checkpoint
from torchtitan_like.checkpoint.manifest import MANIFEST, DamagedError
from torchtitan_like.checkpoint.reader import SavedCheckpoint, checkpoints_at, with_warnings
from torchtitan_like.config import JobConfig
from torchtitan_like.console import Dispensable, notice, quiet
from torchtitan_like.data.encoding.tokenizer import as_encoder
from torchtitan_like.engine.hf_model import ImportedModel
from torchtitan_like.engine.objective import ObjectiveProbes
from torchtitan_like.engine.trained import TrainedModel
from torchtitan_like.engine.unsplit import UnsplitModel
from torchtitan_like.errors import ConfigError
from torchtitan_like.hub.files import ModelFiles
from torchtitan_like.hub.names import CONFIG
from torchtitan_like.model.args import fields_of
from torchtitan_like.model.info import ModelInfo, accepts, image_encoder_of, is_causal, without
from torchtitan_like.model.init import copy_shard
from torchtitan_like.model.names import named_weights
from torchtitan_like.parallel.casts import float32_weights
from torchtitan_like.redact import redact
from torchtitan_like.runtime.dims import ParallelDims
from torchtitan_like.runtime.ranks import Ranks
from torchtitan_like.runtime.store import Location
from torchtitan_like.step.objective.terms import MAIN
from torchtitan_like.step.reference import START, StartingWeights, trains_only_adapters
from torchtitan_like.step.teacher import SameTeachers

NAMED = {"sample-teacher": str(Path(__file__).parents[1] / "train_configs" / "sample_teacher")}


@dataclass(frozen=True)
class Teacher:
    place: str
    unsplit: UnsplitModel
    load: Callable[[list[nn.Module], ParallelDims], str]
    """Fills this rank's shards, and returns a checksum of the source. All ranks call it together."""
    is_start: bool = False
    """Whether it is a copy of the student as its run begins. Any other may lie in a folder of the same name."""

    def beside(self, student: JobConfig, dtype: torch.dtype = torch.float32) -> UnsplitModel:
        """Returns the teacher as it runs: frozen, in the student's layout, and without the blocks of its own terms."""
        model = self.unsplit.blueprint
        model = without(model, ModelInfo(model).later_blocks).requires_grad_(False)
        for parameter in set(model.parameters()) - float32_weights(model):
            parameter.data = parameter.data.to(dtype) if parameter.is_floating_point() else parameter.data
        config = _like_student(self.unsplit.config, student)
        if self.is_start:  # Each stage copies its own weights.
            config.parallelism = student.parallelism.model_copy(deep=True)
        return replace(self.unsplit, config=config, blueprint=model)


def find_teachers(student: UnsplitModel, needs_weights: bool = True) -> dict[str, Teacher]:
    """Returns the teachers by term. It reads only headers, and refuses one that does not suit the student."""
    teachers: dict[str, Teacher] = {}
    for name, place in ObjectiveProbes(student).teachers.items():
        if name == MAIN and place == START:
            teachers |= _own_start(student)
            continue
        key = {"distill": "distillation.teacher", MAIN: "reference"}.get(name, f"the teacher of the term {name}")
        try:
            path = place if os.path.exists(place) else NAMED.get(place, place)
            earlier = _as_it_taught(place, path, student.config)
            is_run = "://" in path or (os.path.isdir(path) and not os.path.isfile(os.path.join(path, CONFIG)))
            if earlier or is_run:
                found = _of_run(path, student.config, earlier)
            else:
                found = _of_hub(path, student.config, needs_weights, bool(image_encoder_of(student.blueprint)))
            teachers[name] = replace(found, place=redact(place))
            _check(found.unsplit, student)
        except (ConfigError, DamagedError) as error:
            raise ConfigError(
                f"{key} = {place!r}: {str(error).replace('checkpoint.initial_load_path: ', '')}"
            ) from None
    return teachers


def _own_start(student: UnsplitModel) -> dict[str, Teacher]:
    """A frozen copy, which `StartingWeights` fills. A model that trains only new adapters needs none."""
    if trains_only_adapters(student.blueprint) and not _began_with_adapters(student.config):
        return {}
    frozen = replace(student, blueprint=copy.deepcopy(student.blueprint))
    return {MAIN: Teacher(START, frozen, lambda parts, dims: "", is_start=True)}


def _began_with_adapters(student: JobConfig) -> bool:
    """Whether they were trained before this reference was set, so that switching them off would go back too far."""
    stored_run = stored_run_of(student)
    if (earlier := stored_run.own_checkpoint or stored_run.initial_checkpoint) is None or earlier.setting(
        "plugins", "lora"
    ) is None:
        return False
    saved = stored_run.resumed.callbacks if stored_run.resumed else {}
    had_this_reference = [START, ""] in saved.get(SameTeachers.__name__, {}).get("teachers", [])
    return StartingWeights.__name__ in saved or not had_this_reference


def _like_student(config: JobConfig, student: JobConfig) -> JobConfig:
    shared = {name: copy.deepcopy(getattr(student, name)) for name in ("training", "data", "parallelism", "compile")}
    config = config.model_copy(update=shared | {"activation_checkpoint": JobConfig().activation_checkpoint})
    config.parallelism.pipeline_parallel_stage_layers, config.data.pairs = None, False
    return config


def _as_it_taught(place: str, path: str, student: JobConfig) -> Location | None:
    """For a resumed student, returns its copy of the checkpoint that taught it, or else the original."""
    resumed = stored_run_of(student).resumed
    identities = resumed.callbacks.get(SameTeachers.__name__, {}).get("teachers", []) if resumed else []
    for then, identity in identities:
        found = re.fullmatch(r"step (\d+), checksum (\w+)", identity)
        if found and redact(then) == redact(place):
            copy = _folder_of_copy(student, found[2]) / f"step-{found[1]}"
            if (copy / MANIFEST).size():
                return copy
            with suppress(ConfigError):
                return next((each for each in checkpoints_at(path) if each.name == copy.name), None)
    return None


def _folder_of_copy(student: JobConfig, checksum: str) -> Location:
    return catalog.checkpoint_root(student.job.dump_folder, student.checkpoint.folder) / f"teacher-{checksum:.12}"


def _of_run(place: str, student: JobConfig, earlier: Location | None) -> Teacher:
    saved = SavedCheckpoint(earlier) if earlier else with_warnings(SavedCheckpoint(checkpoints_at(place)[0]), place)
    trained = TrainedModel(earlier or place, checkpoint=saved)
    if (length := trained.config.training.seq_len) < (longest := student.training.lengths[-1]):
        if failure := trained.unsplit.probes.fails_at(longest):
            raise ConfigError(f"it cannot take {longest} tokens ({failure}); set training.seq_len = {length}")
        notice(f"The teacher was trained on {length} tokens at a time, and will get {longest}.")

    def load(parts: list[nn.Module], dims: ParallelDims) -> str:
        with closing(Ranks(dims)) as ranks:
            if ranks.anywhere([ranks.first(lambda: saved.step) != saved.step])[0]:
                raise ConfigError(f"the teacher {place} is still being trained; name one of its step-N folders")
            try:
                ranks.gather(lambda: saved.verify(ranks.rank, ranks.size))
            except DamagedError as error:
                raise ConfigError(
                    f"the teacher {saved.location} is damaged: {error}; name another checkpoint"
                ) from None
            if student.checkpoint.enable:  # The teacher's own retention may delete it.
                with Dispensable("Keeping a copy of the teacher"):
                    copy_checkpoint(saved, _folder_of_copy(student, saved.manifest.checksum), ranks)
        _fill(parts, trained)
        return f"step {saved.step}, checksum {saved.manifest.checksum:.12}"

    return Teacher(place, replace(trained.unsplit, config=_like_student(trained.config, student)), load)


def _of_hub(place: str, student: JobConfig, needs_weights: bool, reads_images: bool) -> Teacher:
    files = ModelFiles(place)
    with quiet():
        imported = ImportedModel(files, None, [f"--training.seq_len={student.training.lengths[-1]}"], reads_images)
    if needs_weights:
        _ = imported.reader

    def load(parts: list[nn.Module], dims: ParallelDims) -> str:
        _fill(parts, imported)
        names = sorted(files.tensors)  # A sample tells two models apart, and costs no second pass over the files.
        sample = [files.read(name).flatten()[:256].tolist() for name in names[:: len(names) // 16 + 1]]
        return f"checksum {hashlib.sha256(repr(sample).encode()).hexdigest():.12}"

    config = _like_student(imported.config, student)
    tokenizer = imported.tokenizer if config.model.tokenizer else None
    return Teacher(place, replace(imported.unsplit, config=config, tokenizer=tokenizer), load)


@torch.no_grad()
def _fill(parts: list[nn.Module], source: TrainedModel) -> None:
    for name, weight in named_weights(parts).items():
        copy_shard(weight, source.read(name))


def _check(teacher: UnsplitModel, student: UnsplitModel) -> None:
    _check_vocabulary(teacher, student)
    if image_encoder_of(student.blueprint) and not image_encoder_of(teacher.blueprint):
        raise ConfigError("the student reads images, and it cannot; choose a teacher that does")
    if all(getattr(each.tokenizer, "images", None) for each in (teacher, student)):
        from torchtitan_like.data.images.prompt import take_images_alike

        if not take_images_alike(teacher.tokenizer, student.tokenizer):
            raise ConfigError(
                "it makes other tokens or pixels of an image than the student, whose batches it would get; "
                "give the student the teacher's processor, or its image_size, patch_size and merge"
            )
    if is_causal(teacher.blueprint) != is_causal(student.blueprint):
        raise ConfigError("only one of the teacher and the student is causal, so they do not predict the same tokens")
    if missing := ModelInfo(teacher.blueprint).extra_inputs.keys() - ModelInfo(student.blueprint).extra_inputs.keys():
        raise ConfigError(f"it needs the input {min(missing)}, which the student's batches do not have")
    if student.config.data.document_masking:
        if not accepts(teacher.blueprint, "document_ids"):
            raise ConfigError("data.document_masking is true, but the teacher's forward takes no `document_ids`")
        if accepts(teacher.blueprint, "positions") and not accepts(student.blueprint, "positions"):
            raise ConfigError("under data.document_masking it needs `positions`, so the student must take them too")
        if objection := teacher.probes.objection("separate_documents"):
            raise ConfigError(f"data.document_masking is true, but in the teacher {objection}")


def _check_vocabulary(teacher: UnsplitModel, student: UnsplitModel) -> None:
    """Special tokens may have other names, as they have in a base model and its chat model."""
    theirs, ours = as_encoder(teacher.tokenizer), as_encoder(student.tokenizer)
    if theirs and ours and theirs.fingerprint != ours.fingerprint:
        sizes = theirs.vocab_size, ours.vocab_size
        special = [{*each.added_tokens.values(), *range(each.vocab_size, max(sizes))} for each in (theirs, ours)]
        for id in sorted(set(range(max(sizes))) - (special[0] & special[1])):
            one, other = (each.decode([id]) if id < each.vocab_size else None for each in (theirs, ours))
            if one != other:
                raise ConfigError(
                    f"it has another vocabulary: token {id} is {one!r} to the teacher and {other!r} to the student; "
                    "set model.tokenizer to the teacher's"
                )
    if (size := _vocabulary(teacher)) != _vocabulary(student):
        raise ConfigError(
            f"it has another vocabulary: {size} tokens, and the student has {_vocabulary(student)}; "
            f"give the student the teacher's tokenizer, and model.args.vocab_size = {size}"
        )
    if ours and not theirs:
        notice("The teacher has no tokenizer, so only the size of its vocabulary was compared with the student's.")


def _vocabulary(unsplit: UnsplitModel) -> int | None:
    embeddings = ModelInfo(unsplit.blueprint).of_type(nn.Embedding).values()
    return fields_of(unsplit.model_args).get("vocab_size") or next((m.num_embeddings for m in embeddings), None)
