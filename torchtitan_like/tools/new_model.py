"""The files of a new model: a spec, a model over the shared blocks, and a config."""

import json
import keyword
import os
import re
from importlib import import_module
from pathlib import Path
from string import Template

from torchtitan_like.errors import ConfigError
from torchtitan_like.train_spec import train_spec_names

_SPEC = '''\
"""The $name family: its sizes, and how it is trained."""

from torchtitan_like import TrainSpec$register_import

from .model import ${Name}Args, ${Name}Model

FLAVORS = {
    "debugmodel": ${Name}Args(dim=128, n_layers=4, n_heads=4),
    "small": ${Name}Args(dim=768, n_layers=12, n_heads=12, ffn_dim=2048),
}


def get_train_spec() -> TrainSpec:
    """Every other field, such as build_loss_fn or build_dataloader_fn, has a default that may be replaced here."""
    return TrainSpec(model_cls=${Name}Model, model_args=FLAVORS)
$register'''

_MODEL = '''\
"""Plain single-device PyTorch. An export carries this file, so let it import only torch and torchtitan_like.nn."""

from dataclasses import dataclass

from torch import Tensor, nn

from torchtitan_like.nn import Attention, Context, Decoder, DecoderArgs, FeedForward, RMSNorm, Rotary, Sharding


@dataclass
class ${Name}Args(DecoderArgs):
    """Each field, here or in DecoderArgs, can be set as --model.args.FIELD."""

    residual_scale: float = 1.0


class ${Name}Block(nn.Module):
    def __init__(self, args: ${Name}Args) -> None:
        super().__init__()
        self.residual_scale = args.residual_scale
        self.attention_norm = RMSNorm(args.dim, args.norm_eps)
        self.attention = Attention(args.dim, args.n_heads, args.n_kv_heads, args.head_dim)
        self.ffn_norm = RMSNorm(args.dim, args.norm_eps)
        self.feed_forward = FeedForward(args.dim, args.ffn_dim)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        """`x` is [batch, seq, dim], and may be a slice of the sequence: let positions meet only in attention."""
        x = x + self.residual_scale * self.attention(self.attention_norm(x), context)
        return x + self.residual_scale * self.feed_forward(self.ffn_norm(x))


class ${Name}Model(Decoder):
    """Decoder brings the embedding, the head, `forward` and `init_weights`."""

    sharding = Sharding(
        column=("attention.wq", "attention.wk", "attention.wv", "feed_forward.w1", "feed_forward.w3"),
        row=("attention.wo", "feed_forward.w2"),
        divisible=("n_heads", "n_kv_heads"),
    )

    def __init__(self, args: ${Name}Args) -> None:
        args.complete()
        blocks = [${Name}Block(args) for _ in range(args.n_layers)]
        super().__init__(args, blocks, Rotary(args.head_dim, args.rope_theta))
'''

_CONFIG = """\
# A small $name on the source of Python's standard library.

[job]
dump_folder = "outputs/$name"
$imports
[model]
name = "$name"
flavor = "debugmodel"

[training]
dataset = "python-stdlib"
steps = 100
seq_len = 128
local_batch_size = 8
global_batch_size = 8

[optimizer]
lr = 2e-3

[lr_scheduler]
warmup_steps = 10
"""


def write_model(name: str, parent: Path | None = None) -> Path:
    """Make the folder `parent/name`, and return its config. Outside the registry's folders, it registers itself."""
    _check_name(name)
    parent = (parent or Path("models" if _is_searched(Path("models")) else os.curdir)).expanduser()
    folder = parent / name
    values = {"name": name, "Name": name.title().replace("_", ""), "register_import": "", "register": "", "imports": ""}
    if not _is_searched(parent):
        path = json.dumps(os.path.join(parent, name), ensure_ascii=False)  # A TOML string too.
        values["imports"] = f"imports = [{path}]\n"
        values["register_import"] = ", register_train_spec"
        values["register"] = f'\n\nregister_train_spec("{name}", get_train_spec())\n'
    if os.path.lexists(folder):
        raise ConfigError(f"{folder} already exists; choose another name, or another --folder")
    try:
        folder.mkdir(parents=True)
        for file, template in {"__init__.py": _SPEC, "model.py": _MODEL, "config.toml": _CONFIG}.items():
            (folder / file).write_text(Template(template).substitute(values), encoding="utf-8")
    except OSError as error:
        raise ConfigError(f"cannot write {folder}: {error.strerror}; choose another --folder") from None
    return folder / "config.toml"


def _check_name(name: str) -> None:
    if not re.fullmatch(r"[a-z][a-z0-9_]{0,39}", name) or keyword.iskeyword(name):
        raise ConfigError(
            f"{name!r:.60} cannot name a Python package; use up to 40 lower-case letters, digits and _, as in my_model"
        )
    if name in train_spec_names():
        raise ConfigError(f"a spec named {name} already exists; choose another name")


def _is_searched(folder: Path) -> bool:
    """Whether the registry finds models in a folder by their names."""
    packages = (import_module(f"torchtitan_like.{name}") for name in ("models", "experiments"))
    return any(Path(path).resolve() == folder.resolve() for package in packages for path in package.__path__)
