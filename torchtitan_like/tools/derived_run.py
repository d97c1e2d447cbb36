"""Writing a run that was never trained: its one checkpoint is computed from others, as by `average` and `grow`."""

import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import tomli_w
from torch import Tensor

from torchtitan_like.checkpoint import catalog
from torchtitan_like.checkpoint.manifest import DTYPE_NAMES, MANIFEST, Entry, Grid, Manifest, SavedState, file_name
from torchtitan_like.checkpoint.record import RunRecord
from torchtitan_like.checkpoint.tensor_file import write_file
from torchtitan_like.config import JobConfig, to_dict
from torchtitan_like.config.checkpoint import Checkpoint
from torchtitan_like.engine.trained import TrainedModel
from torchtitan_like.errors import ConfigError
from torchtitan_like.hub.origin import copy_origin
from torchtitan_like.redact import redact
from torchtitan_like.runtime.store import Location


def require_empty(out: Path) -> None:
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise ConfigError(f"--out {out} exists and is not an empty folder; choose another")


@contextmanager
def appearing_whole(out: Path) -> Iterator[Location]:
    """Yield a folder that becomes `out` if no error is raised."""
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=out.parent, prefix=f".{out.name}-") as folder:
            yield Location.at(folder) / "run"
            os.replace(Path(folder, "run"), out)
    except OSError as error:
        raise ConfigError(f"--out {out} cannot be written: {error.strerror}") from None


def derived_config(source: TrainedModel, out: Path, description: str) -> JobConfig:
    """Return the source's stored config, for a run in `out` that loads no other."""
    config = source.checkpoint.config
    config.job.dump_folder, config.job.description, config.checkpoint = str(out), description, Checkpoint()
    config.job.imports = source.config.job.imports
    return config


def write_run(
    folder: Location, source: TrainedModel, config: JobConfig, run: SavedState, tensors: Iterable[tuple[str, Tensor]]
) -> None:
    """Each tensor gets a file of its own, so that no two are in memory. The tokenizer and base are the source's."""
    root = folder / config.checkpoint.folder
    step, files, grids, entries = root / f"step-{run.step}", [], [], {}
    for number, (key, tensor) in enumerate(tensors):
        files.append(write_file(step / file_name(number), {key: tensor}))
        grids.append(Grid(cuts=[sorted({0, length}) for length in tensor.shape], ranks=[number] * bool(tensor.numel())))
        entries[key] = Entry(dtype=DTYPE_NAMES[tensor.dtype], grid=number)
    tables = redact(to_dict(config))
    inherited = source.record.model_dump(include={"rules", "date", "model_class", "ancestor"})
    record = RunRecord(**inherited, dump_folder=config.job.dump_folder, config=tables, config_file=catalog.RUN_CONFIG)
    run = run.model_copy(update={"config": tables, "record": record.for_manifest(), "frozen": None})
    (step / MANIFEST).write(Manifest(run=run, files=files, grids=grids, tensors=entries).to_bytes())
    if source.checkpoint.tokenizer_folder:
        shutil.copytree(source.checkpoint.tokenizer_folder, (root / catalog.TOKENIZER).path)
    copy_origin(source.checkpoint.location.parent, root)
    (folder / catalog.RUN_CONFIG).write(tomli_w.dumps(tables).encode())
    record.write(folder)
