"""Reading a tokenizer or a chat template from its files, wherever they are."""

import atexit
import json
import os
import re
import tempfile
from pathlib import Path
from typing import Any

import tokenizers

from torchtitan_like.config.data import Data
from torchtitan_like.console import notice
from torchtitan_like.data.encoding.chat_template import (
    PLAIN_TEMPLATE,
    ChatTemplate,
    with_defaults,
)
from torchtitan_like.data.encoding.library import MODEL_CONFIG, as_in_library, converted_by_library
from torchtitan_like.data.encoding.tokenizer import (
    END_OF_TEXT,
    NAMED_TEMPLATES,
    HuggingFaceTokenizer,
    RankedTokenizer,
    any_of,
    named_tokens,
    templates_of,
)
from torchtitan_like.errors import ConfigError, did_you_mean
from torchtitan_like.runtime.store import Location

MAX_FILE_BYTES = 2**28

_CHOICES = 'give "bytes", a tokenizer.json or Llama 3 tokenizer.model, its folder, a hub id or "tiktoken:NAME"'
_OLDER_FORMS = ("tokenizer.model", "vocab.json", "vocab.txt", "spiece.model", "sentencepiece.bpe.model")
VOCABULARY_FILES = ("tokenizer.json", *_OLDER_FORMS, "original/tokenizer.model")
"""A folder with any of these has a tokenizer."""
_BESIDE_IT = ("tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja")
_RARELY_BESIDE_IT = ("added_tokens.json", f"{NAMED_TEMPLATES}/tool_use.jinja")
TEMPLATE_KEYS = ("chat_template", NAMED_TEMPLATES)
_USUAL_NAMES = {
    "bos_token": ("<|begin_of_text|>", "<s>", "<bos>", "<|bos|>", "[bos]", "[cls]"),
    "eos_token": ("<|end_of_text|>", END_OF_TEXT, "</s>", "<eos>", "<|eos|>", "[eos]", "[sep]"),
}


def set_chat_template(settings: dict[str, Any], data: Data) -> None:
    """Put the config's template and variables into a tokenizer's settings, where checkpoints and exports keep them."""
    if data.chat_template:
        settings.pop(NAMED_TEMPLATES, None)
        settings.update(_load_template(data.chat_template))
    if data.chat_template_kwargs:
        _set_defaults(settings, data.chat_template_kwargs)


def _load_template(name: str) -> dict[str, Any]:
    if name.lower() == "plain":
        return {"chat_template": PLAIN_TEMPLATE}
    reason = ""
    try:
        path = Path(name) if os.path.exists(name) else _download(name)
        if path.is_file() and path.suffix.lower() != ".json":
            return {"chat_template": _read(path)}
        if templates_of(settings := _settings_in(path if path.is_dir() else path.parent)):
            return {key: settings[key] for key in TEMPLATE_KEYS if key in settings}
    except ConfigError as error:
        reason = f" ({str(error).partition('; ')[0]})"
    raise ConfigError(
        f'data.chat_template = {name!r} gave no template{reason}; give "plain", a Jinja file, or the folder or hub id '
        "of a tokenizer that has one"
    )


def _set_defaults(settings: dict[str, Any], variables: dict[str, Any]) -> None:
    templates = templates_of(settings)
    read = set().union(*(ChatTemplate(settings, any_of(()), name).variables for name in templates or ["default"]))
    read -= {"messages", "tools", "documents", "add_generation_prompt", *named_tokens(settings)}  # Always given.
    for name in variables.keys() - read:
        hint = did_you_mean(name, read) or "; remove it, or set data.chat_template"
        raise ConfigError(f"data.chat_template_kwargs has {name!r}, which is no variable of the chat template{hint}")
    templates = {name: with_defaults(template, variables) for name, template in templates.items()}
    settings["chat_template"] = templates.pop("default", None)
    settings |= {NAMED_TEMPLATES: templates} if templates else {}


def read_tokenizer(name: str) -> HuggingFaceTokenizer | RankedTokenizer:
    """Read the tokenizer in a file, a folder, a URL or a hub repository."""
    path = Path(name).expanduser()
    if "://" in name:
        path = local_copy(Location.at(name))
    elif not os.path.exists(path):
        path = _download(name)
    if path.is_dir():
        found = [path / file for file in VOCABULARY_FILES if (path / file).is_file()]
        if not found:
            raise ConfigError(f"{name} holds no tokenizer.json, tokenizer.model or vocab.json; {_CHOICES}")
        path = found[0]
    data = _read(path)
    is_sentencepiece = path.suffix == ".model" and "\x12" in data[:64]  # A protocol buffer, where ranks are text.
    if path.name in _OLDER_FORMS and (is_sentencepiece or path.suffix != ".model"):
        return converted_by_library(path, name, _settings_in(path.parent))
    if not data.lstrip().startswith("{"):
        from torchtitan_like.data.encoding.ranks import from_rank_file

        return from_rank_file(path, data)
    return as_in_library(from_json(path), name)


def _read(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise ConfigError(f"{path} is larger than 256 MiB, the limit for a tokenizer; is it the right file?")
        return path.read_text("utf-8-sig", errors="replace")
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None


def local_copy(source: Location) -> Path:
    """Copy a tokenizer's folder from a store, or one file with those beside it. The copy lasts until the exit."""
    if source.is_local:
        return Path(source.path).absolute()
    is_file = source.size() is not None
    folder, copy = source.parent if is_file else source, tempfile.TemporaryDirectory()
    atexit.register(copy.cleanup)
    wanted = {*VOCABULARY_FILES, *_BESIDE_IT, *_RARELY_BESIDE_IT, "merges.txt", MODEL_CONFIG, source.name}
    for name in wanted.intersection(folder.names()):
        Path(copy.name, name).write_bytes((folder / name).read())
    return Path(copy.name, source.name if is_file else "")


def _download(repository: str) -> Path:
    """Fetch the tokenizer's files, and return their folder in the hub client's cache."""
    looks_local = repository.endswith((".json", ".model", ".jinja")) or (
        "/" in repository and Path(repository).parent.is_dir()
    )
    if looks_local or not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", repository):
        raise ConfigError(f"{repository} does not exist; {_CHOICES}")
    from torchtitan_like.data.listing.hub_files import hub_files

    try:
        paths = hub_files(repository, ["tokenizer.json", *_BESIDE_IT, *_RARELY_BESIDE_IT], _RARELY_BESIDE_IT)
        if "tokenizer.json" not in paths:
            paths = hub_files(repository, [*_OLDER_FORMS, "merges.txt"])
        reason = "it has none"
    except ConfigError as error:
        paths, reason = {}, str(error)
    if not paths:
        hint = did_you_mean(repository, ["bytes"]) or f"; {_CHOICES}"
        raise ConfigError(f"{repository} is no file, and the hub gave no tokenizer.json ({reason}){hint}")
    try:
        hub_files(repository, [MODEL_CONFIG])  # It may decide the tokenizer's class.
    except ConfigError:
        notice(f"The hub could not be asked for {MODEL_CONFIG} of {repository}, so it is taken to have none.")
    return next(iter(paths.values())).parent


def from_json(path: Path) -> HuggingFaceTokenizer:
    """Read a tokenizer.json as it stands, with the settings beside it."""
    backend, settings = backend_and_settings(path)
    if settings.get("eos_token") and not backend.num_special_tokens_to_add(False):
        settings.setdefault("bos_token", None)  # A config that names its tokens has left BOS out on purpose.
    name_bos_and_eos(backend, settings, path)
    add_declared_tokens(backend, settings, path.parent)
    if backend.token_to_id(settings["eos_token"]) is None:
        notice(f"{path} has no token to end documents with, so {settings['eos_token']} is added to it")
    tokenizer = HuggingFaceTokenizer(backend, settings)
    tokenizer.path = path
    return tokenizer


def backend_and_settings(path: Path) -> tuple[tokenizers.Tokenizer, dict[str, Any]]:
    data, settings = _read(path), _settings_in(path.parent)
    try:
        return tokenizers.Tokenizer.from_str(data), settings
    except Exception as error:  # `tokenizers` raises nothing narrower.
        raise ConfigError(f"{path} is not a tokenizer.json: {error}") from None


def name_bos_and_eos(backend: tokenizers.Tokenizer, settings: dict[str, Any], path: Path) -> None:
    """Put their spellings into `settings`. Where those name none, an added token with a usual name is taken."""
    added = {token.content.lower(): token.content for token in backend.get_added_tokens_decoder().values()}
    for key, names in _USUAL_NAMES.items():
        token = settings.get(key, next((added[name] for name in names if name in added), None))
        settings[key] = token.get("content") if isinstance(token, dict) else token
        if not isinstance(settings[key], str | None):
            raise ConfigError(f"{path.with_name('tokenizer_config.json')}: {key} must be a token's spelling")
    settings["eos_token"] = settings["eos_token"] or END_OF_TEXT


def add_declared_tokens(backend: tokenizers.Tokenizer, settings: dict[str, Any], folder: Path) -> None:
    """Add the tokens of the settings as `transformers` does: those with an id, and then those that are only named."""
    named = [token for tokens in named_tokens(settings).values() for token in tokens]
    try:
        entries = {int(id): entry for id, entry in settings.get("added_tokens_decoder", {}).items()}
        if "added_tokens_decoder" not in settings and (legacy := folder / "added_tokens.json").is_file():
            listed = json.loads(_read(legacy)).items()
            entries = {int(id): {"content": token, "special": token in named} for token, id in listed}
            entries = {id: entry for id, entry in entries.items() if id not in backend.get_added_tokens_decoder()}
        flags = ("content", "single_word", "lstrip", "rstrip", "normalized", "special")
        declared = {
            id: tokenizers.AddedToken(**{k: e[k] for k in flags if k in e}) for id, e in sorted(entries.items())
        }
    except (ValueError, TypeError, AttributeError) as error:
        raise ConfigError(f"{folder} has added tokens that cannot be read ({error})") from None
    known = backend.get_added_tokens_decoder()
    backend.add_tokens([token for id, token in declared.items() if repr(token) != repr(known.get(id))])
    for id, token in declared.items():
        if (actual := backend.token_to_id(token.content)) != id:
            notice(f"{folder} declares {token.content} with the id {id}, but it has {actual}, as in transformers.")
            break
    present = {token.content for token in backend.get_added_tokens_decoder().values()}
    own = {settings["bos_token"], settings["eos_token"]}  # The tokenizer adds these itself.
    if missing := [token for token in named if token not in present | own]:
        backend.add_special_tokens([*(token for token in named if token in own), *missing])


def _settings_in(folder: Path) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for path in (folder / "special_tokens_map.json", folder / "tokenizer_config.json"):
        try:
            settings.update(json.loads(_read(path)) if path.is_file() else {})
        except (ValueError, TypeError, RecursionError) as error:
            raise ConfigError(f"{path} is not a JSON object: {error}") from None
    if (template := folder / "chat_template.jinja").is_file():
        settings["chat_template"] = _read(template)
    if others := sorted((folder / NAMED_TEMPLATES).glob("*.jinja")):
        settings[NAMED_TEMPLATES] = {path.stem: _read(path) for path in others}
    return settings
