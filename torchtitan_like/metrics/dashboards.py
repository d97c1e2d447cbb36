"""TensorBoard and Weights & Biases, under torchtitan's tags, so that its dashboards keep working."""

import html
import os
import socket
import sys
import textwrap
import time
import uuid
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from torchtitan_like.config import JobConfig, to_dict
from torchtitan_like.errors import RunError
from torchtitan_like.metrics.records import GrowingFile, Record
from torchtitan_like.redact import redact, redact_command

_GIB = 2**30
_TAGS = {  # A record's key: its tag and the factor to the tag's unit. Other keys are their own tags.
    "loss": ("loss_metrics/global_avg_loss", 1),
    "max_rank_loss": ("loss_metrics/global_max_loss", 1),
    "tokens": ("n_tokens_seen", 1),
    **{key: (f"totals/{key}", 1) for key in ("flops", "parameters", "active_parameters")},
    "mfu": ("mfu(%)", 100),
    "step_seconds": ("time_metrics/end_to_end(s)", 1),
    "data_seconds": ("time_metrics/data_loading(s)", 1),
    "compute_seconds": ("time_metrics/compute(s)", 1),
    "optimizer_seconds": ("time_metrics/optimizer(s)", 1),
    "checkpoint_seconds": ("time_metrics/checkpoint(s)", 1),
    "validation_seconds": ("time_metrics/validation(s)", 1),
    "peak_memory_bytes": ("memory/max_active(GiB)", 1 / _GIB),
    "reserved_memory_bytes": ("memory/max_reserved(GiB)", 1 / _GIB),
}
_FIRST_TAGS = {"loss": "0_loss/train", "val_loss": "0_loss/validation"}


def tagged(record: Record, world_size: int) -> dict[str, float]:
    scalars = {}
    for key, value in record.items():
        if key != "step" and isinstance(value, int | float):
            tag, factor = _TAGS.get(key, (key, 1))
            scalars[f"validation_metrics/{key[4:]}" if key.startswith("val_") else tag] = value * factor
    if "tokens_per_second" in record:
        scalars["throughput(tps)"] = record["tokens_per_second"] / world_size
    if "data_seconds" in record and record.get("step_seconds"):
        scalars["time_metrics/data_loading(%)"] = 100 * record["data_seconds"] / record["step_seconds"]
    return scalars


class TensorBoard:
    """Writes the events itself. `SummaryWriter` has a thread for that, which dies of a full disk with a traceback."""

    def __init__(self, config: JobConfig, steps_done: int, world_size: int) -> None:
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog
        from tensorboard.summary.writer.record_writer import RecordWriter

        # Files are read in the order of their names, and a restart may take less than a second.
        name = f"events.out.tfevents.{time.time():.6f}.{socket.gethostname()}"
        self._file = GrowingFile(Path(config.job.dump_folder) / config.metrics.save_tb_folder / name)
        self._event, self._world_size = Event, world_size
        self._writer = RecordWriter(SimpleNamespace(write=self._file.append))
        self._add(file_version="brain.Event:2")
        self._add(step=steps_done + 1, session_log=SessionLog(status=SessionLog.START))  # Hides the steps to be redone.

    def write(self, record: Record) -> None:
        scalars = tagged(record, self._world_size)
        # TensorBoard opens on the groups whose names sort first, and torchtitan's tag for the loss does not.
        scalars |= {tag: record[key] for key, tag in _FIRST_TAGS.items() if isinstance(record.get(key), float)}
        if "fingerprint" in scalars:  # A scalar would keep only 24 of its bits.
            self.write_text(record["step"], "fingerprint", str(scalars.pop("fingerprint")))
        self._add(step=record["step"], summary={"value": [{"tag": t, "simple_value": x} for t, x in scalars.items()]})

    def write_text(self, step: int, name: str, text: str) -> None:
        from torch.utils.tensorboard import summary

        # TensorBoard renders Markdown, in which indented text stays as it is.
        self._add(step=step, summary=summary.text(name, textwrap.indent("\n".join(text.splitlines()), "    ")))

    def flush(self) -> None:
        """Every event is handed to the system as it is written."""

    def close(self) -> None:
        self._file.close()

    def _add(self, **fields: Any) -> None:
        self._writer.write(self._event(wall_time=time.time(), **fields).SerializeToString())


class WeightsAndBiases:
    """A resumed job continues its run there. Its own step cannot go back, so the charts use ours as their axis."""

    def __init__(self, config: JobConfig, steps_done: int, world_size: int) -> None:
        import wandb

        folder = Path(config.job.dump_folder)
        id_file = folder / "wandb" / "run-id"
        stored = id_file.read_text().strip() if steps_done and id_file.exists() else ""
        run_id = os.environ.get("WANDB_RUN_ID") or stored or uuid.uuid4().hex[:12]
        id_file.parent.mkdir(parents=True, exist_ok=True)
        id_file.write_text(run_id)
        arguments, sys.argv = sys.argv, redact_command(sys.argv)  # wandb uploads the command line by itself.
        try:
            self._run = wandb.init(
                entity=os.environ.get("WANDB_TEAM"),
                project=os.environ.get("WANDB_PROJECT", "torchtitan-like"),
                name=os.environ.get("WANDB_NAME") or os.environ.get("WANDB_RUN_NAME") or folder.resolve().name,
                id=run_id,
                resume="allow",
                dir=str(folder),
                config=redact(to_dict(config)),
            )
        except wandb.Error as error:
            raise RunError(f"{error} (WANDB_MODE=offline needs no account)") from None
        finally:
            sys.argv = arguments
        self._run.define_metric("*", step_metric="step")
        self._html = wandb.Html
        self._world_size = world_size

    def write(self, record: Record) -> None:
        self._run.log({"step": record["step"], **tagged(record, self._world_size)})

    def write_text(self, step: int, name: str, text: str) -> None:
        self._run.log({"step": step, name: self._html(f"<pre>{html.escape(text)}</pre>")})

    def flush(self) -> None:
        """wandb's own process keeps what it has been handed."""

    def close(self) -> None:
        self._run.finish()
