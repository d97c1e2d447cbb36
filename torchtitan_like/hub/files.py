"""Reading a Hugging Face model, from a folder or the hub: JSON and safetensors only."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open
from torch import Tensor

from torchtitan_like.errors import ConfigError
from torchtitan_like.hub import mxfp4
from torchtitan_like.hub.names import INDEX, WEIGHTS

MAX_JSON_BYTES = 2**26


class Stored(NamedTuple):
    file: Path
    dtype: str
    shape: tuple[int, ...]


class ModelFiles:
    """A model's files in a folder or on the hub. The hub's are downloaded into its cache as they are asked for."""

    def __init__(self, place: str) -> None:
        self.place, self.is_folder = place, os.path.isdir(place)
        is_hub_id = re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", place) and not os.path.exists(place.partition("/")[0])
        if not self.is_folder and not is_hub_id:
            raise ConfigError(f"{place} is neither a folder nor a hub id such as HuggingFaceTB/SmolLM2-135M")

    def find(self, name: str, required: bool = False) -> Path | None:
        if self.is_folder:
            path = Path(self.place, name)
            if required and not os.path.isfile(path):
                raise ConfigError(f"{self.place} has no {name}")
            return path if os.path.isfile(path) else None
        try:
            from torchtitan_like.data.listing.hub_files import hub_files

            found, reason = hub_files(self.place, [name]).get(name), "it has none"
        except ConfigError as error:
            found, reason, required = None, str(error), True
        if required and not found:
            raise ConfigError(
                f"{self.place} is no folder, and the hub gave no {name} ({reason}); "
                "check the name and the connection, and for a gated or private model run `hf auth login`"
            )
        return found

    def find_all(self, names: Sequence[str]) -> dict[str, Path]:
        """Find those of some optional files that the model has."""
        if self.is_folder:
            return {name: path for name in names if (path := self.find(name))}
        from torchtitan_like.data.listing.hub_files import hub_files

        return hub_files(self.place, names, rare=names)

    def read_json(self, name: str, required: bool = False) -> dict[str, Any]:
        if (path := self.find(name, required)) is None:
            return {}
        try:
            if path.stat().st_size > MAX_JSON_BYTES:
                raise ConfigError(f"{path} is larger than 64 MiB, the limit for a model's JSON file")
            table = json.loads(path.read_bytes())  # From bytes, json finds the encoding and skips a BOM.
        except OSError as error:
            raise ConfigError(f"cannot read {path}: {error.strerror}") from None
        except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
            raise ConfigError(f"{path} is not valid JSON: {error}") from None
        if not isinstance(table, dict):
            raise ConfigError(f"{path} is not a JSON object")
        return table

    def tensor_names(self) -> list[str]:
        """List the stored tensors without fetching the shards of a large model."""
        places = {} if self.find(WEIGHTS) else self.read_json(INDEX).get("weight_map")
        return list(places or self._stored) if isinstance(places, dict) else []

    @cached_property
    def tensors(self) -> dict[str, Stored]:
        """Every tensor, from the files' headers alone. The two halves of one in MXFP4 appear as what they decode to."""
        tensors = dict(self._stored)
        for name in [name.removesuffix(mxfp4.BLOCKS) for name in tensors if name.endswith(mxfp4.BLOCKS)]:
            blocks, scales = tensors[name + mxfp4.BLOCKS], tensors.get(name + mxfp4.SCALES)
            is_packed = scales and blocks.dtype == scales.dtype == "U8" and name not in tensors
            if scales and is_packed and (shape := mxfp4.decoded_shape(blocks.shape, scales.shape)):
                del tensors[name + mxfp4.BLOCKS], tensors[name + mxfp4.SCALES]
                tensors[name] = Stored(blocks.file, "BF16", shape)
        return tensors

    @cached_property
    def _stored(self) -> dict[str, Stored]:
        tensors: dict[str, Stored] = {}
        for path in self._weight_files():
            with _opened(path) as file:
                for name in file.keys():  # noqa: SIM118
                    if name in tensors:
                        raise ConfigError(f"both {tensors[name].file} and {path.name} hold {name}")
                    header = file.get_slice(name)
                    tensors[name] = Stored(path, header.get_dtype(), tuple(header.get_shape()))
        return tensors

    def read(self, name: str) -> Tensor:
        """Read one tensor. Its file is mapped anew each time, so that the pages leave this process with the tensor."""
        if name not in self._stored:
            return mxfp4.decode(self.read(name + mxfp4.BLOCKS), self.read(name + mxfp4.SCALES))
        with _opened(self._stored[name].file) as file:
            return file.get_tensor(name)

    def _weight_files(self) -> list[Path]:
        if single := self.find(WEIGHTS):
            return [single]
        if not (index := self.read_json(INDEX)):
            raise ConfigError(
                f"{self.place} has neither {WEIGHTS} nor {INDEX}. Pickled weights (.bin, .pth) are never loaded; "
                "`save_pretrained` in transformers writes safetensors"
            )
        places = index.get("weight_map")
        names = sorted(set(map(str, places.values()))) if isinstance(places, dict) else []
        if not names or not all(re.fullmatch(r"[\w.+-]+\.safetensors", name) for name in names):
            raise ConfigError(f"the weight_map in {self.place}/{INDEX} must name .safetensors files beside it")
        return [path for name in names if (path := self.find(name, required=True))]


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "pt") as file:
            yield file
    except (SafetensorError, OSError) as error:
        raise ConfigError(
            f"{path} is not a whole safetensors file ({error}); download it again (in a git clone: git lfs pull)"
        ) from None
