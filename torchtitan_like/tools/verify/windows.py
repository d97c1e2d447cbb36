"""`verify` shrinks a model's windows and chunks with its sequences, since a longer one would hide its faults."""

import re
from typing import Any

from torchtitan_like import engine
from torchtitan_like.model.args import fields_of
from torchtitan_like.model.info import ModelInfo

_NAME = re.compile(r"window|chunk|span|segment|stride|dilation|block_size|floor_scale")
_SHORTEST = 8


def shrunk_windows(args: Any, seq_len: int, shorter: int) -> dict[str, Any]:
    """Returns the args whose names say that they measure a part of the sequence, each cut in proportion."""

    def shrunk(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [shrunk(each) for each in value]
        if type(value) is not int or not _SHORTEST < value < seq_len:
            return value
        return max(_SHORTEST, 2 ** (value * shorter // seq_len).bit_length() // 2)

    spans = {name: value for name, value in fields_of(args).items() if _NAME.search(name)}
    return {
        name: new
        for name, value in spans.items()
        if (new := shrunk(value)) != (list(value) if isinstance(value, tuple) else value)
    }


def longest_window(run: engine.ResolvedRun, seq_len: int) -> int:
    """Returns the longest below `seq_len` that a module has as a setting or gives to `context.attend`."""
    modules = ModelInfo(run.blueprint).modules.values()
    kept = [value for module in modules for name, value in vars(module).items() if _NAME.search(name)]
    windows = probed.windows if (probed := run.probes.probe_model()) else ()
    return max((span for span in (*kept, *windows) if type(span) is int and span < seq_len), default=0)
