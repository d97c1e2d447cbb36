"""Putting the file together."""

import dataclasses
from importlib import import_module

import tomli_w

from torchtitan_like import engine
from torchtitan_like.config import JobConfig
from torchtitan_like.engine.model_args import find_flavor
from torchtitan_like.errors import ConfigError
from torchtitan_like.hub.bundle.expressions import Expressions, bracketed
from torchtitan_like.hub.bundle.sources import PACKAGE, Sources, is_model_code, joined
from torchtitan_like.hub.bundle.syntax import Symbol
from torchtitan_like.redact import redact
from torchtitan_like.train_spec import TrainSpec
from torchtitan_like.trainer import Trainer

_SHARED = {
    "AuxiliaryLoss",
    "BatchTotal",
    "Ends",
    "Experts",
    "ExtraInput",
    "Images",
    "KVCache",
    "Masking",
    "Mixture",
    "MixtureOfExperts",
    "Router",
    "Sharding",
    "Traits",
}
"""The trainer recognises these by their class, so a copy would go unrecognised."""
_SHARED |= {"SequenceView", "has_values", "kernels_for"}  # And it chooses through these.
_HELPERS = {"MAIN", "up_to_last"}
"""Shipped models use these, which are not public, so the file gets its own copy."""
_PUBLIC_MODULES = (PACKAGE, f"{PACKAGE}.nn", f"{PACKAGE}.data")

_FILE = '''"""A whole recipe in one file: its config, its model and the training loop. Edit any of it.

    python THIS_FILE.py [--section.key value ...]
    torchrun --nproc_per_node 4 THIS_FILE.py [--section.key value ...]

`torchtitan-like eject CONFIG THIS_FILE.py --check` shows what has changed since, here and in the package.
"""

{imports}

# The config

CONFIG = """
{config}"""{long_lines}


# The model


{model}


{spec}


# The training loop


{loop}


if __name__ == "__main__":
    {main}
'''


def assemble(config: JobConfig) -> str:
    """The source of the file. It registers its own copy of the spec, which its config names."""
    spec = engine.find_spec(config)
    if not spec.build_args_fn:
        find_flavor(spec, config)

    def copies(symbol: Symbol) -> bool:
        if symbol.module == Trainer.__module__ or symbol.name in _HELPERS:
            return True
        return is_model_code(symbol.module) and symbol.name not in _SHARED

    sources = Sources(copies, [spec.model_cls], reserved=["CONFIG", "FLAVORS", "SPEC"], public_path=_public_path)
    writer = Expressions(sources)
    trainer = writer.name_of(Trainer)
    # The outside code stays imported, for the plugins that it may hold, and a name can be registered only once.
    name = f"{config.model.name}_ejected" if config.job.imports else config.model.name
    spec_source = _spec_source(spec, config, name, writer)
    main = f"{writer.symbol(f'{PACKAGE}.cli.eject', 'run_recipe')}(CONFIG, {trainer}, __file__)"

    excerpts = sources.ordered()
    needs = writer.used | {symbol for excerpt in excerpts for symbol in excerpt.needs}
    imports = sources.import_lines([symbol for symbol in needs if not sources.is_copied(symbol)])
    if any(each.lazy_annotations for each in excerpts):
        imports = f"from __future__ import annotations\n\n{imports}"
    settings = config.model_dump(mode="json", exclude_unset=True, exclude_none=True)
    settings["model"] = settings.get("model", {}) | {"name": name}
    toml = tomli_w.dumps(redact(settings)).replace("\\", "\\\\").replace('"""', '""\\"')
    return _FILE.format(
        imports=imports,
        config=toml,
        long_lines="  # noqa: E501" if max(map(len, toml.split("\n"))) > 120 else "",
        model=joined(excerpt for excerpt in excerpts if excerpt.file.name != Trainer.__module__),
        spec=spec_source,
        loop=joined(excerpt for excerpt in excerpts if excerpt.file.name == Trainer.__module__),
        main=main,
    )


def _public_path(symbol: Symbol) -> Symbol | None:
    """Return the path under which docs/api.md lists a symbol of this package, since only that one is sure to stay."""
    if not symbol.name or symbol.module.partition(".")[0] != PACKAGE:
        return None
    for module in map(import_module, _PUBLIC_MODULES):
        if symbol.name not in module.__all__:
            continue
        if getattr(module, symbol.name) is getattr(import_module(symbol.module), symbol.name):
            return Symbol(module.__name__, symbol.name)
    return None


def _spec_source(spec: TrainSpec, config: JobConfig, name: str, writer: Expressions) -> str:
    """The spec's own builders are copied with its model. Its adapter describes the installed model, so is not."""

    def installed(field: str) -> str:
        return f"{writer.symbol(PACKAGE, 'get_train_spec')}({writer.write(config.model.name)}).{field}"

    arguments = [f"model_cls={writer.write(spec.model_cls, 4)}", "model_args=FLAVORS"]
    flavors = writer.write(dict(spec.model_args))
    for field in dataclasses.fields(spec)[2:]:
        if (value := getattr(spec, field.name)) is not field.default:
            try:
                source = installed(field.name) if field.name == "state_dict_adapter" else writer.write(value, 4)
            except ConfigError:  # A lambda or a closure.
                source = installed(field.name)
            arguments.append(f"{field.name}={source}")
    lines = [f"FLAVORS = {flavors}", f"SPEC = {writer.symbol(PACKAGE, 'TrainSpec')}{bracketed('()', arguments, 0)}"]
    if config.job.imports and any("get_train_spec(" in argument for argument in arguments):
        load = writer.symbol(f"{PACKAGE}.config.imports", "import_all")
        lines.insert(1, load + bracketed("()", [writer.write(config.job.imports, 4)], 0))
    return "\n".join([*lines, f"{writer.symbol(PACKAGE, 'register_train_spec')}({writer.write(name)}, SPEC)"])
