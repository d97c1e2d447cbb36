"""The table of GPUs, for MFU and for `plan`. The file that $TORCHTITAN_LIKE_GPUS names adds to it."""

import os
import re
from pathlib import Path

from pydantic import PositiveFloat, PositiveInt, ValidationError

from torchtitan_like.config.load import read_toml
from torchtitan_like.config.section import Section
from torchtitan_like.errors import ConfigError, did_you_mean

VERSION = 1


class GPU(Section):
    """One entry of `gpus.toml`, which explains the fields."""

    match: str = ""
    memory_gib: PositiveFloat
    bf16_tflops: PositiveFloat
    float8_tflops: PositiveFloat | None = None
    memory_gb_per_s: PositiveFloat
    link_gb_per_s: PositiveFloat
    network_gb_per_s: PositiveFloat
    gpus_per_host: PositiveInt = 8


def known_gpus() -> dict[str, GPU]:
    own = os.environ.get("TORCHTITAN_LIKE_GPUS")
    return _read(Path(__file__).with_name("gpus.toml")) | (_read(Path(own).expanduser()) if own else {})


def gpu_named(name: str) -> GPU:
    gpus = known_gpus()
    if name.lower() not in gpus:
        raise ConfigError(f"{name} is not a known GPU ({', '.join(gpus)}){did_you_mean(name, gpus)}")
    return gpus[name.lower()]


def gpu_of_device(device_name: str) -> GPU | None:
    """The entry for a name as the driver reports it, such as `NVIDIA A100-SXM4-40GB`. The user's win ties."""
    entries = [(_words(gpu.match or name), gpu) for name, gpu in reversed(known_gpus().items())]
    matching = [(len(words), gpu) for words, gpu in entries if words <= _words(device_name)]
    return max(matching, key=lambda pair: pair[0])[1] if matching else None


def _words(name: str) -> set[str]:
    return set(re.findall(r"[a-z0-9]+", name.lower()))


def _read(path: Path) -> dict[str, GPU]:
    table = read_toml(path)
    if (version := table.pop("version", VERSION)) != VERSION:
        raise ConfigError(f"{path} has version {version!r}, and this release reads version {VERSION}")
    gpus = {}
    for name, fields in table.items():
        try:
            gpus[name.lower()] = GPU.model_validate(fields)
        except ValidationError as error:
            fault = error.errors()[0]
            raise ConfigError(f"{path}: {'.'.join(map(str, (name, *fault['loc'])))}: {fault['msg']}") from None
    return gpus
