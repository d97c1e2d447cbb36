"""Python state as JSON and back, without pickle. What JSON lacks becomes `{"$": kind, "value": ...}`."""

import base64
import math
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchtitan_like.checkpoint.manifest import DTYPE_NAMES, DTYPES, DamagedError
from torchtitan_like.checkpoint.tensor_file import raw_bytes
from torchtitan_like.errors import ConfigError

_COLLECTIONS = {"tuple": tuple, "set": set, "frozenset": frozenset}


def _tagged(kind: str, *value: Any) -> dict[str, Any]:
    return {"$": kind, "value": list(value)}


def encode(value: Any, where: str) -> Any:
    """Return a copy of `value` that JSON can hold. If there can be none, the error names the value by `where`."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufcSU":
        kind = "array" if isinstance(value, np.ndarray) else "numpy"
        return _tagged(kind, value.dtype.str, list(value.shape), encode(np.asarray(value).tobytes(), where))
    if value is None or type(value) in (bool, int, str):
        return value
    if type(value) is float:
        return value if math.isfinite(value) else _tagged("float", str(value))
    if isinstance(value, bytes | bytearray):
        return _tagged("bytes", base64.b64encode(value).decode())
    if type(value) in (Tensor, torch.nn.Parameter) and value.dtype in DTYPE_NAMES:
        return _tagged("tensor", DTYPE_NAMES[value.dtype], list(value.shape), encode(bytes(raw_bytes(value)), where))
    if isinstance(value, Mapping):
        items = {key: encode(item, f"{where}[{key!r}]") for key, item in value.items()}
        if all(type(key) is str and key != "$" for key in items):
            return items
        return _tagged("dict", *([encode(key, f"a key of {where}"), item] for key, item in items.items()))
    if type(value) in (list, deque, *_COLLECTIONS.values()):
        members = [encode(item, f"{where}[{index}]") for index, item in enumerate(value)]
        if isinstance(value, deque):
            return _tagged("deque", members, value.maxlen)
        return members if isinstance(value, list) else _tagged(type(value).__name__, members)
    raise ConfigError(
        f"{where} is a {type(value).__name__}, which a checkpoint cannot hold without pickle; "
        "use numbers, text, bytes, lists, tuples, sets, dicts, numpy arrays and tensors"
    )


def _array(dtype: str, shape: list[int], data: bytes) -> np.ndarray:
    return np.frombuffer(data, np.dtype(dtype)).reshape(shape).copy()  # frombuffer refuses Python objects.


def _tensor(dtype: str, shape: list[int], data: bytes) -> Tensor:
    flat = torch.frombuffer(bytearray(data), dtype=DTYPES[dtype]) if data else torch.empty(0, dtype=DTYPES[dtype])
    return flat.reshape(shape)


_BUILDERS: dict[str, Callable[..., Any]] = {
    **_COLLECTIONS,
    "deque": deque,
    "dict": lambda *items: dict(items),
    "float": float,
    "bytes": base64.b64decode,
    "array": _array,
    "numpy": lambda *fields: _array(*fields)[()],
    "tensor": _tensor,
}


def decode(value: Any) -> Any:
    try:
        if isinstance(value, dict) and "$" in value:
            return _BUILDERS[value["$"]](*decode(value["value"]))
        if isinstance(value, dict):
            return {key: decode(item) for key, item in value.items()}
        return [decode(item) for item in value] if isinstance(value, list) else value
    except DamagedError:
        raise
    except Exception as error:
        raise DamagedError(f"the checkpoint holds a value that cannot be decoded: {error!r:.200}") from None
