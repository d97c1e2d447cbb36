"""The public Python names, and the generated end of docs/api.md that lists them. update_reference.py writes it."""

import ast
import dataclasses
import inspect
import re
import textwrap
from collections.abc import Iterator
from functools import reduce
from importlib import import_module
from itertools import pairwise
from typing import Any, get_args

import torchtitan_like
from torchtitan_like import (
    Callback,
    LastStage,
    Plugin,
    StepResult,
    Term,
    Trainer,
    TrainSpec,
    TrainState,
    compat,
    engine,
    nn,
    protocols,
)
from torchtitan_like.config.keys import all_keys
from torchtitan_like.config.reference import key_table
from torchtitan_like.config.section import Section
from torchtitan_like.hub import TableAdapter
from torchtitan_like.plugins.registry import BUILT_IN
from torchtitan_like.tools.sweep.settings import SweepFile
from torchtitan_like.train_spec import get_train_spec, shipped_families

PACKAGE = torchtitan_like.__name__
MODULES = {
    "checkpoint": "open_checkpoint",
    "config.imports": "import_all",
    "config.section": "Section",
    "data": "build_dataloader build_tokenizer",
    "data.images.processor": "ImageProcessor SquareImages",
    "errors": "ConfigError",
    "hub": "TableAdapter",
    "metrics": "log_text read_records",
    "models.llama3.model": "Llama LlamaArgs",
    "nn.images": "Images",
    "optim": "OptimizersContainer",
    "protocols": "Batch IGNORE_INDEX LossFunction",
    "snapshot": "take_snapshot",
    "step.validation": "build_validator",
    "tools.generate": "Sampling generate load_model",
    "train_spec": "train_spec_names",
}
"""The public names beside those of the top level, `nn`, `compat` and `engine`, by their module."""
LOOP_PARTS = sorted(set(re.findall(r"\bengine\.(\w+(?:\.\w+)?)", inspect.getsource(Trainer))))
"""What the loop calls of `engine`. An ejected file holds a copy of the loop, so these are public too."""
_INTERNAL = {"TrainState.optimizer_state", "LastStage.output", "LastStage.may_chunk"}
"""Documented attributes that only the trainer needs, and that the page leaves out."""


def public_paths() -> set[str]:
    """Return every public name as a dotted path."""
    names = {module: listed.split() for module, listed in MODULES.items()}
    names |= {"nn": nn.__all__, "compat": compat.__all__, "engine": LOOP_PARTS}
    paths = {f"{PACKAGE}.{module}.{name}" for module, listed in names.items() for name in listed}
    return paths | {f"{PACKAGE}.{name}" for name in [*torchtitan_like.__all__, "compat", "engine", "nn"]}


class _Shown(str):
    """A default value, which a signature prints without quotes."""

    def __repr__(self) -> str:
        return str(self)


def _shown(default: Any) -> Any:
    if default is inspect.Parameter.empty or isinstance(default, int | float | str | tuple | None):
        return default
    name = getattr(default, "__name__", "")
    return _Shown(name if name.isidentifier() and not name.startswith("_") else "...")


def call_of(name: str, thing: Any, types: bool = False) -> str:
    """Return `name(arguments)`, or the name alone for what users do not call with arguments of its own."""
    is_error = isinstance(thing, type) and issubclass(thing, Exception) and "__init__" not in vars(thing)
    is_schema = isinstance(thing, type) and (issubclass(thing, Section) or getattr(thing, "_is_protocol", False))
    is_ours = str(getattr(thing, "__module__", "")).startswith(PACKAGE)
    if is_error or is_schema or not is_ours or not callable(thing):
        return name
    if isinstance(thing, type) and getattr(thing.__init__, "__module__", "").startswith("torch."):
        return f"{name}(...)"  # Torch's own signature, which differs between its versions.
    signature = inspect.signature(thing)
    parameters = [
        each.replace(default=_shown(each.default), annotation=each.annotation if types else each.empty)
        for each in signature.parameters.values()
        if each.name != "self"
    ]
    returned = signature.return_annotation if types else signature.empty
    text = str(signature.replace(parameters=parameters, return_annotation=returned))
    return name + re.sub(r"\b(?:[a-z_]+\.)+(?=[A-Za-z])", "", text) if types else name + text


def _row(*cells: str) -> str:
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def _summary(thing: Any) -> str:
    """Return the docstring that the source gives a class or function of ours, as one paragraph."""
    if not str(getattr(thing, "__module__", "")).startswith(PACKAGE):
        return ""
    text = thing.__doc__ or ""
    is_made_up = text.startswith(f"{getattr(thing, '__name__', '')}(")  # A dataclass without one gets its signature.
    return "" if is_made_up else " ".join(text.split())


def _documented(cls: type) -> dict[str, str]:
    """Return each attribute and property that the class's own body documents, with its docstring."""
    (definition,) = ast.parse(textwrap.dedent(inspect.getsource(cls))).body
    assert isinstance(definition, ast.ClassDef)
    found = {}
    for statement, following in pairwise(definition.body):
        match statement, following:
            case (
                ast.AnnAssign(target=ast.Name(id=name)) | ast.Assign(targets=[ast.Name(id=name)]),
                ast.Expr(value=ast.Constant(value=str(text))),
            ):
                found[name] = text
    found |= {name: each.__doc__ for name, each in vars(cls).items() if isinstance(each, property) and each.__doc__}
    return {name: " ".join(text.split()) for name, text in found.items()}


def _names(heading: str, module: Any, names: list[str]) -> Iterator[str]:
    yield from ("", f"### {heading}", "")
    for name in sorted(names):
        thing = reduce(getattr, name.split("."), module)
        is_second_path = module is not torchtitan_like or "." in name
        if is_second_path and getattr(torchtitan_like, name.rpartition(".")[2], None) is thing:
            yield f"- `{name}`: The same as at the top level."
        else:
            yield ": ".join(filter(None, [f"- `{call_of(name, thing)}`", _summary(thing)]))


def _loop_parts() -> Iterator[str]:
    yield from ("", f"### `{PACKAGE}.engine`, for ejected files", "", "```text")
    yield from (call_of(name, reduce(getattr, name.split("."), engine)) for name in LOOP_PARTS)
    yield "```"


def _attributes(cls: type) -> Iterator[str]:
    yield from ("", "| attribute | meaning |", "|---|---|")
    yield from (
        _row(f"`{name}`", meaning)
        for name, meaning in _documented(cls).items()
        if f"{cls.__name__}.{name}" not in _INTERNAL
    )


def _methods(cls: type, names: list[str] | None = None) -> Iterator[str]:
    yield from ("", "| method | meaning |", "|---|---|")
    for name, method in vars(cls).items():
        if inspect.isfunction(method) and not name.startswith("_") and (names is None or name in names):
            yield _row(f"`{call_of(name, method)}`", _summary(method))


def _model_args() -> Iterator[str]:
    yield from ("", "### Args of the models", "", "Set them under `[model.args]`. Their defaults depend on the flavor.")
    yield from ("", "| family | arg | meaning |", "|---|---|---|")
    common = {"all": nn.DecoderArgs, "with experts": nn.MixtureArgs}
    for family, cls in common.items():
        yield from (_row(family, f"`{name}`", meaning) for name, meaning in _documented(cls).items())
    for family in sorted({*shipped_families(), "diffusion"} - {"transformers"}):
        cls = type(next(iter(get_train_spec(family).model_args.values())))
        bases = [base for base in reversed(cls.__mro__) if dataclasses.is_dataclass(base)]
        meanings = {name: meaning for base in bases for name, meaning in _documented(base).items()}
        listed = {field.name for base in bases if base in common.values() for field in dataclasses.fields(base)}
        for field in dataclasses.fields(cls):
            if field.name not in listed:
                yield _row(f"`{family}`", f"`{field.name}`", meanings.get(field.name) or _table_fields(field.type))


def _table_fields(annotation: Any) -> str:
    """Describe an arg that is a table, such as `rope_scaling`."""
    tables = [kind for kind in get_args(annotation) or [annotation] if dataclasses.is_dataclass(kind)]
    names = dict.fromkeys(f"`{field.name}`" for table in tables for field in dataclasses.fields(table))
    return f"A table with {', '.join(names)}." if names else ""


def _builders() -> Iterator[str]:
    yield from ("", "### Builders of a `TrainSpec`", "", "| field | the trainer calls it as |", "|---|---|")
    for name, annotation in TrainSpec.__annotations__.items():
        for kind in getattr(annotation, "__args__", [annotation]):
            if getattr(kind, "_is_protocol", False) and "__call__" in vars(kind):
                yield _row(f"`{name}`", f"`{call_of('', kind.__call__, types=True)}`")
    yield from ("", "| what they return | its methods |", "|---|---|")
    returned = "Tokenizer DataLoader LossFunction Optimizers LRSchedulers Validator MetricsProcessor StateDictAdapter"
    for name in returned.split():
        yield _protocol_row(getattr(protocols, name))


def _protocol_row(protocol: type) -> str:
    members = {
        name: each for name, each in vars(protocol).items() if name in ("__call__", "__iter__") or name[0] != "_"
    }
    return _row(f"`{protocol.__name__}`", ", ".join(f"`{call_of(name, each)}`" for name, each in members.items()))


def _plugin_settings() -> str:
    keys = []
    for name in BUILT_IN:
        module = import_module(f"{PACKAGE}.plugins.{name}")
        (settings,) = (each for key, each in vars(module).items() if key.endswith("Settings"))
        keys += all_keys(settings, f"plugins.{name}.")
    return key_table(keys)


def api_page() -> str:
    lines = ["## Reference", "", "Generated from the source by `python scripts/update_reference.py`."]
    lines += _names(f"`{PACKAGE}`", torchtitan_like, torchtitan_like.__all__)
    lines += _names(f"`{PACKAGE}.nn`", nn, nn.__all__)
    in_modules = [f"{module}.{name}" for module, listed in MODULES.items() for name in listed.split()]
    for module in MODULES:
        import_module(f"{PACKAGE}.{module}")
    lines += _names(f"Other modules of `{PACKAGE}`", torchtitan_like, in_modules)
    lines += ["", "### Hooks of a `Callback`", *_methods(Callback)]
    for cls in (TrainState, StepResult, nn.Context, nn.Sharding, Term, LastStage, TableAdapter):
        lines += ["", f"### `{cls.__name__}`", *_attributes(cls)]
    lines += ["", "### `Router`", *_methods(nn.Router, ["score", "choose", "add_losses", "rebalance", "reset_balance"])]
    lines += ["", "### Methods of a `Plugin`", *_methods(Plugin), *_attributes(Plugin)]
    lines += _builders()
    lines += _model_args()
    lines += ["", "### Settings of the built-in plugins", "", _plugin_settings()]
    lines += ["", "### Keys of a sweep file", "", key_table(all_keys(SweepFile))]
    lines += _loop_parts()
    lines += ["", f"### `{PACKAGE}.compat`, with torchtitan's calls", ""]
    lines += [", ".join(f"`{name}`" for name in compat.__all__)]
    return "\n".join(lines) + "\n"
