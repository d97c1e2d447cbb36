"""Flags, config keys and flavors as JSON values, and what of such a record is no longer true."""

import argparse
import dataclasses
import json
import pkgutil
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from unittest import mock

import torchtitan_like
from torchtitan_like import ConfigError, JobConfig, get_train_spec, load_config
from torchtitan_like.cli import COMMANDS, main
from torchtitan_like.config import torchtitan
from torchtitan_like.config.keys import all_keys
from torchtitan_like.config.overrides import set_key
from torchtitan_like.config.section import Section, choices
from torchtitan_like.train_spec import train_spec_names

SAMPLES = (2, 0.5, "text", ["text"], [2])
"""A key is recorded with the first of these that it takes, beside its default and its choices."""
ENTRIES = {
    "training.batch_size_schedule": {"step": 2, "global_batch_size": 8},
    "training.seq_len_schedule": {"step": 2, "seq_len": 8},
    "validation.tasks": {"path": "text"},
    "lr_scheduler.restarts": {"step": 2},
    "data.sources": {"path": "text"},
    "data.weight_schedule": {"step": 2, "weights": {"text": 1.0}},
    "optimizer.groups": {"pattern": "*"},
    "validation.sources": {"path": "text"},
}
"""The least that a table in each list needs."""
TAKES_OVERRIDES = "--section.key"
DEFAULTED_LATER = {"peek --step": 1}
"""Flags that the parser leaves unset, each with the default that its command then applies."""


def plain(value):
    return json.loads(json.dumps(value, default=str))


class _Parsing(Exception):
    pass


def _stop(parser, arguments=None, *_, **__):
    raise _Parsing(parser, arguments)


def describe_command(command):
    """Each flag, and each positional by its number, from the parser that the command builds."""
    try:
        with mock.patch.object(argparse.ArgumentParser, "parse_known_args", _stop):
            main([command, "--training.steps=1"])
    except _Parsing as parsing:
        parser, left = parsing.args
    else:
        return {}
    positionals = [action for action in parser._actions if not action.option_strings]
    found = {} if left else {f"{command} {TAKES_OVERRIDES}": {}}
    for action in parser._actions:
        entry = {"nargs": action.nargs, "default": action.default, "choices": action.choices and list(action.choices)}
        entry |= {"required": action.required or None, "repeats": isinstance(action, argparse._AppendAction) or None}
        for flag in {*(action.option_strings or [f"#{positionals.index(action) + 1}"])} - {"-h", "--help"}:
            found[f"{command} {flag}"] = plain({key: value for key, value in entry.items() if value is not None})
    return dict(sorted(found.items()))


def describe_commands():
    return {flag: entry for command in COMMANDS for flag, entry in describe_command(command).items()}


def command_differences(record):
    commands = dict.fromkeys(flag.split()[0] for flag in record)
    today = {flag: entry for command in commands for flag, entry in describe_command(command).items()}
    for flag, was in record.items():
        if (now := today.get(flag)) is None:
            yield f"{flag}: is gone"
            continue
        wider = {None: ("?", "+", "*"), "?": ("*",), "+": ("*",)}.get(was.get("nargs"), ())
        if now.get("nargs") not in (was.get("nargs"), *wider) or was.get("repeats", False) > now.get("repeats", False):
            yield f"{flag}: takes another number of values"
        default = DEFAULTED_LATER.get(flag) if now.get("default") is None else now["default"]
        if not was.get("required") and default != was.get("default"):
            yield f"{flag}: the default was {was.get('default')!r} and is {default!r}"
        if "choices" in now and not set(was.get("choices", ["any value"])) <= set(now["choices"]):
            yield f"{flag}: took {was.get('choices', 'any value')} and takes {now['choices']}"
    for flag, now in today.items():
        if now.get("required") and not record.get(flag, {}).get("required"):
            yield f"{flag}: has become required"


def _load(key, value=None, as_flag=False):
    """The config that sets one key. In a list of tables, it is the first table's."""
    raw, (table, in_list, _) = {}, key.partition(".N.")
    if in_list:
        set_key(raw, table, [dict(ENTRIES[table])])
    if value is None:
        return load_config(raw)
    if as_flag:
        return load_config(raw, [f"--{key.replace('.N.', '.0.')}={value if isinstance(value, str) else _toml(value)}"])
    set_key(raw, key.replace(".N.", ".0."), value)
    return load_config(raw)


def _toml(value):
    return json.dumps(value).replace('": ', '" = ')


def _value(config, key):
    found = config.model_dump(mode="json")
    for part in key.split("."):
        found = found[0 if part == "N" else part]
    return found


def _fault(key, value, lands_in):
    """Why a value does not get through, from a file or from a flag."""
    # The flag of a key that only torchtitan has builds a schema, which takes a tenth of a second.
    for as_flag in (False, True) if lands_in or key == "model.converters" else (False,):
        try:
            config = _load(key, value, as_flag)
            torchtitan.refuse_lacking(config, quiet=True)
            if lands_in and _value(config, lands_in) != value:
                return f"gives {lands_in} = {_value(config, lands_in)!r}"
        except (ConfigError, KeyError) as error:
            return f"is refused{' as a flag' * as_flag}: {error}"
    return None


def _taken(key, lands_in, candidates):
    sample = next(([value] for value in SAMPLES if not _fault(key, value, lands_in)), [])
    unique = {json.dumps(value): value for value in (*candidates, True, False, *sample) if value is not None}
    return [value for value in unique.values() if not _fault(key, value, lands_in)]


def describe_keys():
    """Our keys have a default. torchtitan's spellings have none, and name the key that they set, if any."""
    record, fields = {}, dict(all_keys(JobConfig))
    for key, field in fields.items():
        default = _value(_load(key), key)
        record[key] = {"default": default, "takes": _taken(key, key, [default, *choices(field.annotation)])}
    for old, new in torchtitan.RENAMED.items():
        if new in fields:
            record[old] = {"sets": new, "takes": _taken(old, new, record[new]["takes"])}
    for key in sorted(torchtitan.TYPES.keys() - fields.keys() - {"job.config_file", "experimental.custom_import"}):
        sample = {bool: False, int: 2, float: 0.5, str: "text"}.get(torchtitan.TYPES[key], ["text"])
        value = torchtitan.LACKING.get(key, [sample])[0]
        record[key] = {"takes": [] if _fault(key, value, None) else [value]}
    record["model.converters"]["takes"] = [["quantize.linear.float8"]]
    return record


def key_differences(record):
    for key, was in record.items():
        lands_in = key if "default" in was else was.get("sets")
        yield from (f"{key} = {value!r} {why}" for value in was["takes"] if (why := _fault(key, value, lands_in)))
        with suppress(ConfigError, KeyError):  # Reported above.
            if "default" in was and (now := _value(_load(key), key)) != was["default"]:
                yield f"{key}: the default was {was['default']!r} and is {now!r}"


def _describe_field(field):
    default = {} if field.is_required() else {"default": field.get_default(call_default_factory=True)}
    return plain(default | ({"choices": allowed} if (allowed := choices(field.annotation)) else {}))


def describe_tables():
    """The keys outside the schema: each plugin's table, the sweep file and the file of GPUs."""
    return {
        f"{module.__name__}:{name} {key}": _describe_field(field)
        for module in _modules()
        for name, table in vars(module).items()
        if isinstance(table, type) and issubclass(table, Section) and table.__module__ == module.__name__
        if ".config." not in module.__name__ and not name.startswith("_")
        for key, field in table.model_fields.items()
    }


def table_differences(record):
    for name, was in record.items():
        table, key = name.split()
        try:
            now = _describe_field(pkgutil.resolve_name(table).model_fields[key])
        except (ImportError, AttributeError, KeyError):
            yield f"{name}: is gone"
            continue
        if "default" in was and now.get("default", "required") != was["default"]:
            yield f"{name}: the default was {was['default']!r} and is {now.get('default', 'required')!r}"
        if "choices" in now and not set(was.get("choices", ["any value"])) <= set(now["choices"]):
            yield f"{name}: took {was.get('choices', 'any value')} and takes {now['choices']}"


def describe_flavors(specs=None):
    """Each flavor's values, which are the defaults of `model.args`."""
    return {
        f"{name} {flavor}": plain(dataclasses.asdict(args))
        for name in specs or train_spec_names()
        for flavor, args in get_train_spec(name).model_args.items()
    }


def flavor_differences(record):
    today = describe_flavors({name.split()[0] for name in record})
    for name, was in record.items():
        yield from changes(was, today[name], f"{name}: ") if name in today else [f"{name}: is gone"]


def changes(was, now, prefix=""):
    """What nested tables have lost or changed. They may have gained keys."""
    for key, value in was.items():
        if key not in now:
            yield f"{prefix}{key} is gone"
        elif isinstance(value, dict) and isinstance(now[key], dict):
            yield from changes(value, now[key], f"{prefix}{key}.")
        elif now[key] != value:
            yield f"{prefix}{key} was {value!r} and is {now[key]!r}"


def _modules():
    root = Path(torchtitan_like.__file__).parent
    paths = sorted(path.relative_to(root.parent).with_suffix("").parts for path in root.rglob("*.py"))
    names = (".".join(parts).removesuffix(".__init__") for parts in paths)
    return [import_module(name) for name in names if name != "torchtitan_like.kernels.scan"]  # It needs Triton.
