"""The .py files and the config.json of a model that `transformers` does not know."""

import enum
import graphlib
import importlib
import math
import re
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from torchtitan_like.errors import ConfigError
from torchtitan_like.hub.bundle.expressions import Expressions, bracketed, fields_in
from torchtitan_like.hub.bundle.sources import PACKAGE, Excerpt, Sources, joined
from torchtitan_like.hub.bundle.syntax import Symbol
from torchtitan_like.model.adapter import OWN_FORMAT_VERSION, OWN_MODEL_TYPE, exported_weights
from torchtitan_like.model.contract import offered
from torchtitan_like.model.info import image_encoder_of, is_causal

_WRAPPER, _ENTRY = f"{PACKAGE}.hub.wrapper", "modeling"
_BUILDER = '''def build_model(args):
    """The plain PyTorch model, from the `model_args` of config.json."""
    model_args = {args}
    return {model}(model_args)
'''
_CLASS = """class {name}({base}):
    config_class = {stem}Config
    build = staticmethod(build_model)
"""


def with_own_code(
    model_cls: Any, model_args: Any, blueprint: nn.Module, seed: int
) -> tuple[dict[str, Any], dict[str, str]]:
    """Return the model's part of config.json, and the source files by name."""
    stem = "Exported" + re.sub(r"\W", "", type(blueprint).__name__).removesuffix("Model")
    task = "ForCausalLM" if is_causal(blueprint) else "ForMaskedLM"
    classes = {"AutoConfig": f"{stem}Config", "AutoModel": f"{stem}Model", f"AutoModel{task}": f"{stem}{task}"}
    reserved = ["build_model", "model_args", "args", *classes.values()]
    sources = Sources(lambda symbol: True, [type(blueprint), model_cls, type(model_args)], reserved, lean=True)
    writer = Expressions(sources)

    model = writer.write(model_cls, indent=4)
    stored, args = _split_args(model_args, "args", writer, indent=4)
    builder = _BUILDER.format(args=args, model=model)
    _check_copy(_files(sources, writer.used, builder), stored, blueprint)
    parts = [builder, f"class {stem}Config({writer.symbol(_WRAPPER, 'ExportedConfig')}):\n    pass\n"]
    for kind in ("Model", task):
        base = "ExportedWithImages" if kind == "ForCausalLM" and image_encoder_of(blueprint) else f"Exported{kind}"
        parts.append(_CLASS.format(name=stem + kind, base=writer.symbol(_WRAPPER, base), stem=stem))

    groups = exported_weights(blueprint).values()
    tied = {name: names[0] for names in groups for name in names[1:]}
    linears = {name: module for name, module in blueprint.named_modules() if isinstance(module, nn.Linear)}
    vocabulary = next((module.num_embeddings for module in blueprint.modules() if isinstance(module, nn.Embedding)), 0)
    config = {
        "model_type": OWN_MODEL_TYPE,
        "format_version": OWN_FORMAT_VERSION,
        "architectures": [stem + task],
        "auto_map": {auto: f"{_ENTRY}.{name}" for auto, name in classes.items()},
        "model_args": stored,
        "seed": seed,
        "vocab_size": stored.get("vocab_size", vocabulary) if isinstance(stored, dict) else vocabulary,
        "output_layer": next((name for name in reversed(linears) if linears[name].out_features == vocabulary), None),
        "tie_word_embeddings": bool(tied),
        "tied_weights": tied,
        "skipped_weights": sorted(blueprint.state_dict().keys() - {name for names in groups for name in names}),
        "use_cache": False,
    }
    if (mask := offered(blueprint, "mask_token_id")) is not None:
        config["mask_token_id"] = mask
    return config, _files(sources, writer.used, "\n\n".join(parts))


def _is_json(value: Any) -> bool:
    if isinstance(value, list):
        return all(map(_is_json, value))
    return value is None or type(value) in (bool, int, str) or (type(value) is float and math.isfinite(value))


def _split_args(value: Any, place: str, writer: Expressions, indent: int) -> tuple[Any, str]:
    """Split a value into what JSON can hold (`...` for nothing), and an expression that rebuilds it from `place`."""
    if _is_json(value):
        return value, place
    if type(value) is tuple and _is_json(list(value)):
        return list(value), f"tuple({place})"
    if isinstance(value, enum.Enum) and _is_json(value.value):
        return value.value, f"{writer.name_of(type(value))}({place})"
    fields = dict(value) if isinstance(value, Mapping) else fields_in(value)
    if fields is None or not all(isinstance(name, str) and name.isidentifier() for name in fields):
        return ..., writer.write(value, indent)
    fields |= getattr(value, "__dict__", {})
    parts = {name: _split_args(item, f'{place}["{name}"]', writer, indent + 4) for name, item in fields.items()}
    arguments = [f"{name}={code}" for name, (_, code) in parts.items()]
    if isinstance(value, Mapping):
        code = "dict" + bracketed("()", arguments, indent)
    else:
        code = writer.symbol(_WRAPPER, "restored") + bracketed("()", [writer.name_of(type(value)), *arguments], indent)
    return {name: stored for name, (stored, _) in parts.items() if stored is not ...}, code


def _files(sources: Sources, entry_needs: set[Symbol], entry: str) -> dict[str, str]:
    """Write one file for each source file that was drawn on, or one in all if they import each other in a circle."""
    excerpts = sources.ordered()
    graph = {e.file.name: {s.module for s in e.needs if sources.is_copied(s)} - {e.file.name} for e in excerpts}
    try:
        graphlib.TopologicalSorter(graph).prepare()
        stems = {module: re.sub(r"\W", "_", module.removeprefix(f"{PACKAGE}.")).strip("_") for module in graph}
    except graphlib.CycleError:
        stems = {}
    if len({_ENTRY, *map(str.lower, stems.values())}) <= len(stems):
        stems = {}

    def text(stem: str) -> str:
        members = [excerpt for excerpt in excerpts if stems.get(excerpt.file.name, _ENTRY) == stem]
        needs = {symbol for excerpt in members for symbol in excerpt.needs} | (entry_needs if stem == _ENTRY else set())
        outside = [s for s in needs if not sources.is_copied(s) or stems.get(s.module, _ENTRY) != stem]
        imports = sources.import_lines(outside, lambda module: f".{stems[module]}" if module in stems else module)
        code = "\n\n\n".join(filter(None, [joined(members), entry.strip() * (stem == _ENTRY)]))
        return _heading(members, stem) + f"{imports}\n\n\n{code}".strip() + "\n"

    return {f"{stem}.py": text(stem) for stem in [*stems.values(), _ENTRY]}


def _heading(members: list[Excerpt], stem: str) -> str:
    about = "The classes that `auto_map` names" if stem == _ENTRY else f"What the model needs of {members[0].file.name}"
    if any(excerpt.lazy_annotations for excerpt in members):
        return f'"""{about}."""\n\nfrom __future__ import annotations\n\n'
    return f'"""{about}."""\n\n'


def _check_copy(files: dict[str, str], stored: Any, blueprint: nn.Module) -> None:
    """Build the model from the copy, so that what the syntax tree does not show is missed now and not by a reader."""
    with tempfile.TemporaryDirectory() as folder:
        package = "exported_" + re.sub(r"\W", "_", Path(folder).name)
        Path(folder, package).mkdir()
        for name, text in files.items():
            Path(folder, package, name).write_text(text, "utf-8")
        sys.path.append(folder)
        try:
            build = importlib.import_module(f"{package}.{_ENTRY}").build_model
            with torch.device("meta"):
                copy = build(stored)
        except Exception as error:
            raise ConfigError(
                f"{type(blueprint).__name__} cannot be built from a copy of the code that its source names "
                f"({error!r}); let it reach everything that it needs by name, through imports"
            ) from None
        finally:
            sys.path.remove(folder)
            for module in [module for module in sys.modules if module.partition(".")[0] == package]:
                del sys.modules[module]
    shapes = [{name: tensor.shape for name, tensor in model.state_dict().items()} for model in (copy, blueprint)]
    if differing := sorted(name for name, _ in shapes[0].items() ^ shapes[1].items()):
        raise ConfigError(f"built from a copy of its code, {type(blueprint).__name__} has another {differing[0]}")
