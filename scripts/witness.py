"""A plugin for `job.imports` that notes each finished step of each rank."""

import json
import os
import time
from pathlib import Path

from torchtitan_like import Callback, Plugin, Trainer, register_plugin


class Notes(Callback):
    def before_step(self, trainer: Trainer) -> None:
        time.sleep(float(os.environ.get("STEP_SLEEP", "0")))  # Stands for a larger model on an accelerator.

    def after_step(self, trainer: Trainer, result: object) -> None:
        note = {"rank": trainer.parallel_dims.rank, "pid": os.getpid(), "step": trainer.step, "time": time.time()}
        with Path(f"{trainer.config.job.dump_folder}.steps").open("a") as file:
            file.write(json.dumps(note) + "\n")


class Witness(Plugin):
    name = "witness"

    def callbacks(self, trainer: Trainer) -> list[Callback]:
        return [Notes()]


register_plugin(Witness, configuration_and_paths=["witness"])
