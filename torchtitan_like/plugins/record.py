"""The active plugins' callbacks, and the record of which package each plugin came from."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torchtitan_like.callback import Callback, TrainState
from torchtitan_like.console import notice
from torchtitan_like.plugins.contract import Plugin
from torchtitan_like.plugins.registry import provider

VERSION = 1


def plugin_callbacks(plugins: Sequence[Plugin], trainer: TrainState) -> list[Callback]:
    own = [callback for plugin in plugins for callback in plugin.callbacks(trainer)]
    return [PluginRecord(plugins), *own] if plugins else []


class PluginRecord(Callback):
    """Logs the plugins, writes `plugins.json`, and keeps the same list in each checkpoint."""

    name = "plugins"

    def __init__(self, plugins: Sequence[Plugin]) -> None:
        self.entries = [
            dict(zip(("name", "package", "version"), (plugin.name, *provider(type(plugin))), strict=True))
            for plugin in plugins
        ]

    def on_train_start(self, trainer: TrainState) -> None:
        if trainer.parallel_dims.rank == 0 and trainer.step < trainer.config.training.steps:
            parameters = list(trainer.blueprint.parameters())
            trained, total = sum(p.numel() for p in parameters if p.requires_grad), sum(p.numel() for p in parameters)
            notice(f"Plugins: {_described(self.entries)}. Training {trained:,} of {total:,} parameters.")
            text = json.dumps({"version": VERSION, "plugins": self.entries}, indent=1)
            Path(trainer.config.job.dump_folder, "plugins.json").write_text(text + "\n")

    def state_dict(self) -> dict[str, Any]:
        return {"plugins": self.entries}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["plugins"] != self.entries:
            notice(f"The checkpoint was saved with other plugins or versions: {_described(state['plugins'])}.")


def _described(entries: list[dict[str, str]]) -> str:
    return ", ".join("{name} ({package} {version})".format(**entry) for entry in entries)
