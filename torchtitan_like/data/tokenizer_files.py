"""From what `model.tokenizer` says to a tokenizer."""

import base64
import json
import os
import re
from pathlib import Path
from typing import Any

import tokenizers

from torchtitan_like.config import JobConfig
from torchtitan_like.console import notice
from torchtitan_like.data.bpe import LLAMA3_PATTERN
from torchtitan_like.data.chat_template import PLAIN_TEMPLATE
from torchtitan_like.data.tokenizer import END_OF_TEXT, ByteTokenizer, HuggingFaceTokenizer, TiktokenTokenizer
from torchtitan_like.errors import ConfigError, did_you_mean

Tokenizer = ByteTokenizer | HuggingFaceTokenizer | TiktokenTokenizer
MAX_FILE_BYTES = 2**28

_CHOICES = 'give "bytes", a tokenizer.json or Llama 3 tokenizer.model, its folder, a hub id or "tiktoken:NAME"'
_IN_A_FOLDER = ("tokenizer.json", "tokenizer.model", "original/tokenizer.model")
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
    if template := job_config.data.chat_template:  # Kept in the tokenizer, so that checkpoints and exports have it.
        tokenizer.settings["chat_template"] = _load_template(template)
    return tokenizer


def _load_template(name: str) -> Any:
    if name.lower() == "plain":
        return PLAIN_TEMPLATE
    try:
        path = Path(name) if os.path.exists(name) else _download(name).parent
        if path.is_file() and path.suffix.lower() != ".json":
            return _read(path)
        if template := _settings_in(path if path.is_dir() else path.parent).get("chat_template"):
            return template
    except ConfigError:
        pass
    raise ConfigError(
        f'data.chat_template = {name!r} gave no template; give "plain", a Jinja file, or the folder or hub id of a '
        "tokenizer that has one"
    )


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
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    try:
        path = hf_hub_download(repository, "tokenizer.json")
        for file in ("tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"):
            try:
                hf_hub_download(repository, file)
            except EntryNotFoundError as error:  # A lost connection raises one too.
                if isinstance(error, LocalEntryNotFoundError) and try_to_load_from_cache(repository, file) is None:
                    notice(f"The hub could not be asked for {file} of {repository}, which may set EOS or a template.")
    except Exception as error:  # The hub's errors and those of its HTTP client share no other base.
        reason = str(error).strip().split("\n")[0]
        hint = did_you_mean(repository, ["bytes"]) or f"; {_CHOICES}"
        raise ConfigError(f"{repository} is no file, and the hub gave no tokenizer.json ({reason}){hint}") from None
    return Path(path)


def _from_json(path: Path, data: str) -> HuggingFaceTokenizer:
    try:
        backend = tokenizers.Tokenizer.from_str(data)
    except Exception as error:  # `tokenizers` raises nothing narrower.
        raise ConfigError(f"{path} is not a tokenizer.json: {error}") from None
    settings = _settings_in(path.parent)
    added = {token.content.lower(): token.content for token in backend.get_added_tokens_decoder().values()}
    for key, names in _USUAL_NAMES.items():
        token = settings.get(key, next((added[name] for name in names if name in added), None))
        settings[key] = token.get("content") if isinstance(token, dict) else token
        if not isinstance(settings[key], str | None):
            raise ConfigError(f"{path.with_name('tokenizer_config.json')}: {key} must be a token's spelling")
    settings["eos_token"] = settings["eos_token"] or END_OF_TEXT
    if backend.token_to_id(settings["eos_token"]) is None:
        notice(f"{path} has no token to end documents with, so {settings['eos_token']} is added to it")
    return HuggingFaceTokenizer(backend, settings)


def _settings_in(folder: Path) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for path in (folder / "special_tokens_map.json", folder / "tokenizer_config.json"):
        try:
            settings.update(json.loads(_read(path)) if path.is_file() else {})
        except (ValueError, TypeError, RecursionError) as error:
            raise ConfigError(f"{path} is not a JSON object: {error}") from None
    if (template := folder / "chat_template.jinja").is_file():
        settings["chat_template"] = _read(template)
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
