"""Bringing a loader's state of version 1 (0.1.0) or 2 (2f84b1c) into the current format."""

import copy
from typing import Any

from torchtitan_like.config import config_from_dict
from torchtitan_like.data.ordering.plan import STATE_VERSION, Timeline
from torchtitan_like.data.saved_step import SavedStep, origin_in
from torchtitan_like.data.sources import training_sources


def upgraded(saved: SavedStep) -> dict[str, Any]:
    state, config = copy.deepcopy(saved.state), config_from_dict(saved.config, run_code=False)
    settings, sources, origin = state["past"]["settings"], state["past"]["sources"], origin_in(state)
    sizes = [sources.get(str(number), {}).get("samples", 1) for number in range(len(training_sources(config)))]
    timeline = Timeline(config, sizes, origin.step if origin else 0)
    for key, was in sources.items():
        if state["version"] == 1:  # Such a run had one length and one seed.
            seq_len, seed = (
                settings["training.seq_len"],
                settings["training.seed"] if settings["data.shuffle"] else None,
            )
            count = timeline.order.counts(state["samples"])[int(key)]
            was |= {"seq_len": seq_len, "key": int(key), "legs": [[seq_len, seed, count]]}
        if was["max_tokens"]:
            last_step = config.training.steps - (saved.step - state["steps"])
            to_come = timeline.counts(last_step)[int(key)] - timeline.counts(state["steps"])[int(key)]
            was["planned"] = sum(count for *_, count in was["legs"]) + max(0, to_come)
    edition = state.pop("rules", 1)
    return state | {
        "version": STATE_VERSION,
        "edition": edition,
        "origin": origin and origin.in_current_format()._asdict(),
    }
