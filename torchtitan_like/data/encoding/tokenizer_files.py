"""From what `model.tokenizer` says to a tokenizer."""

import base64
import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import tokenizers

from torchtitan_like.checkpoint.reader import checkpoints_at
from torchtitan_like.checkpoint.resume import readable_runs, resumed_run
from torchtitan_like.config import JobConfig
from torchtitan_like.console import notice
from torchtitan_like.data.encoding.bpe import LLAMA3_PATTERN
from torchtitan_like.data.encoding.chat_template import (
    NAMED_TEMPLATES,
    PLAIN_TEMPLATE,
    ChatTemplate,
    any_of,
    templates_of,
    with_defaults,
)
from torchtitan_like.data.encoding.tokenizer import (
    END_OF_TEXT,
    OWN_POST_PROCESSOR,
    ByteTokenizer,
    HuggingFaceTokenizer,
    TiktokenTokenizer,
    named_tokens,
)
from torchtitan_like.data.listing.hub_files import hub_files
from torchtitan_like.errors import ConfigError, did_you_mean

Tokenizer = ByteTokenizer | HuggingFaceTokenizer | TiktokenTokenizer
MAX_FILE_BYTES = 2**28

_CHOICES = 'give "bytes", a tokenizer.json or Llama 3 tokenizer.model, its folder, a hub id or "tiktoken:NAME"'
_IN_A_FOLDER = ("tokenizer.json", "tokenizer.model", "original/tokenizer.model")
_BESIDE_IT = ("tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja")
_RARELY_BESIDE_IT = ("added_tokens.json", f"{NAMED_TEMPLATES}/tool_use.jinja")
_USUAL_NAMES = {
    "bos_token": ("<|begin_of_text|>", "<s>", "<bos>", "<|bos|>", "[bos]", "[cls]"),
    "eos_token": ("<|end_of_text|>", END_OF_TEXT, "</s>", "<eos>", "<|eos|>", "[eos]", "[sep]"),
}
_LLAMA3_SPECIALS = [
    *("begin_of_text", "end_of_text", "reserved_special_token_0", "reserved_special_token_1", "finetune_right_pad_id"),
    *("reserved_special_token_2", "start_header_id", "end_header_id", "eom_id", "eot_id", "python_tag"),
    *(f"reserved_special_token_{number}" for number in range(3, 248)),
]


def build_tokenizer(job_config: JobConfig) -> Tokenizer:
    model = job_config.model
    name = model.tokenizer or model.hf_assets_path or "bytes"
    try:
        tokenizer = load_tokenizer(name)
    except ConfigError as error:
        raise ConfigError(f"model.{'tokenizer' if model.tokenizer else 'hf_assets_path'}: {error}") from None
    if getattr(tokenizer, "undeclared", None):
        tokenizer = as_trained(tokenizer, _fingerprint_at_start(job_config))
    # The template and its variables are kept in the tokenizer, so that checkpoints and exports have them.
    if template := job_config.data.chat_template:
        tokenizer.settings.pop(NAMED_TEMPLATES, None)
        tokenizer.settings.update(_load_template(template))
    if variables := job_config.data.chat_template_kwargs:
        _set_defaults(tokenizer.settings, variables)
    return tokenizer


def as_trained(tokenizer: Any, fingerprint: str | None) -> Any:
    """Release 0.1.0 read no tokens from the files beside tokenizer.json, so the models that it trained have none."""
    undeclared = getattr(tokenizer, "undeclared", None)
    if undeclared is None or undeclared.fingerprint != fingerprint:
        return tokenizer
    notice("These weights were trained without the tokens that only the tokenizer's config adds, so they stay text.")
    undeclared.settings = tokenizer.settings
    return undeclared


def _fingerprint_at_start(config: JobConfig) -> str | None:
    start = None if config.checkpoint.initial_load_in_hf else config.checkpoint.initial_load_path
    with suppress(ConfigError):  # Loading explains it.
        run = resumed_run(config) or next(readable_runs(checkpoints_at(start) if start else []), None)
        return run.tokenizer if run else None
    return None


def _load_template(name: str) -> dict[str, Any]:
    if name.lower() == "plain":
        return {"chat_template": PLAIN_TEMPLATE}
    reason = ""
    try:
        path = Path(name) if os.path.exists(name) else _download(name).parent
        if path.is_file() and path.suffix.lower() != ".json":
            return {"chat_template": _read(path)}
        if templates_of(settings := _settings_in(path if path.is_dir() else path.parent)):
            return {key: settings[key] for key in ("chat_template", NAMED_TEMPLATES) if key in settings}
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


def load_tokenizer(name: str | os.PathLike[str]) -> Tokenizer:
    """`bytes`, `tiktoken:NAME`, a file, a folder or a hub id."""
    name, path = str(name), Path(name).expanduser()
    if name.lower() == "bytes":
        return ByteTokenizer()
    if name.lower().startswith("tiktoken:"):
        return _named_tiktoken(name.partition(":")[2])
    if not os.path.exists(path):
        path = _download(name)
    if path.is_dir():
        found = [path / file for file in _IN_A_FOLDER if (path / file).is_file()]
        if not found:
            raise ConfigError(f"{name} holds no tokenizer.json or tokenizer.model; {_CHOICES}")
        path = found[0]
    data = _read(path)
    return _from_json(path, data) if data.lstrip().startswith("{") else _from_rank_file(path, data)


def _read(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise ConfigError(f"{path} is larger than 256 MiB, the limit for a tokenizer; is it the right file?")
        return path.read_text("utf-8-sig", errors="replace")
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None


def _download(repository: str) -> Path:
    looks_local = repository.endswith((".json", ".model", ".jinja")) or (
        "/" in repository and Path(repository).parent.is_dir()
    )
    if looks_local or not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", repository):
        raise ConfigError(f"{repository} does not exist; {_CHOICES}")
    try:
        paths = hub_files(repository, ["tokenizer.json", *_BESIDE_IT, *_RARELY_BESIDE_IT], _RARELY_BESIDE_IT)
        reason = "it has none"
    except ConfigError as error:
        paths, reason = {}, str(error)
    if "tokenizer.json" not in paths:
        hint = did_you_mean(repository, ["bytes"]) or f"; {_CHOICES}"
        raise ConfigError(f"{repository} is no file, and the hub gave no tokenizer.json ({reason}){hint}")
    return paths["tokenizer.json"]


def _from_json(path: Path, data: str) -> HuggingFaceTokenizer:
    settings = _settings_in(path.parent)
    try:
        if OWN_POST_PROCESSOR in settings:
            data = json.dumps(json.loads(data) | {"post_processor": settings.pop(OWN_POST_PROCESSOR)})
        backend = tokenizers.Tokenizer.from_str(data)
    except Exception as error:  # `tokenizers` raises nothing narrower.
        raise ConfigError(f"{path} is not a tokenizer.json: {error}") from None
    added = {token.content.lower(): token.content for token in backend.get_added_tokens_decoder().values()}
    for key, names in _USUAL_NAMES.items():
        token = settings.get(key, next((added[name] for name in names if name in added), None))
        settings[key] = token.get("content") if isinstance(token, dict) else token
        if not isinstance(settings[key], str | None):
            raise ConfigError(f"{path.with_name('tokenizer_config.json')}: {key} must be a token's spelling")
    settings["eos_token"] = settings["eos_token"] or END_OF_TEXT
    before = str(backend.get_added_tokens_decoder())
    _add_declared_tokens(backend, settings, path.parent)
    if backend.token_to_id(settings["eos_token"]) is None:
        notice(f"{path} has no token to end documents with, so {settings['eos_token']} is added to it")
    has_more = str(backend.get_added_tokens_decoder()) != before
    tokenizer = HuggingFaceTokenizer(backend, settings)
    tokenizer.undeclared = HuggingFaceTokenizer(tokenizers.Tokenizer.from_str(data), settings) if has_more else None
    return tokenizer


def _add_declared_tokens(backend: tokenizers.Tokenizer, settings: dict[str, Any], folder: Path) -> None:
    """As `transformers` does: those with an id in its order, and then the special ones that are only named."""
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


def _from_rank_file(path: Path, data: str) -> TiktokenTokenizer:
    # Not tiktoken's own reader, which caches a file by its path and so would miss an edit.
    ranks = {}
    for number, line in enumerate(data.split("\n"), 1):
        try:
            if line.strip():
                token, rank = line.split()
                ranks[base64.b64decode(token, validate=True)] = int(rank)
        except ValueError:
            raise ConfigError(
                f"{path}, line {number}: not a base64 token and its rank, as in Llama 3's tokenizer.model; "
                "for a SentencePiece model, give its tokenizer.json"
            ) from None
    if sorted(ranks.values()) != list(range(len(ranks))) or any(bytes([byte]) not in ranks for byte in range(256)):
        raise ConfigError(f"{path} is incomplete: a rank file has all 256 bytes, and each rank from 0 once")
    specials = {f"<|{name}|>": len(ranks) + place for place, name in enumerate(_LLAMA3_SPECIALS)}
    return TiktokenTokenizer(ranks, specials, LLAMA3_PATTERN, "<|begin_of_text|>", "<|end_of_text|>")


def _named_tiktoken(name: str) -> TiktokenTokenizer:
    import tiktoken.registry

    known = tiktoken.list_encoding_names()
    if name not in known:
        raise ConfigError(f"tiktoken has no encoding {name!r} ({', '.join(known)}){did_you_mean(name, known)}")
    try:
        # An `Encoding` keeps its ranks and pattern private; its constructor's arguments are tiktoken's plugin format.
        parts = (tiktoken.registry.ENCODING_CONSTRUCTORS or {})[name]()
    except (OSError, ValueError) as error:
        raise ConfigError(f"tiktoken could not download {name} ({error}); offline, set TIKTOKEN_CACHE_DIR") from None
    specials = {END_OF_TEXT: len(parts["mergeable_ranks"]) + len(parts["special_tokens"]), **parts["special_tokens"]}
    return TiktokenTokenizer(parts["mergeable_ranks"], specials, parts["pat_str"], END_OF_TEXT, END_OF_TEXT)
