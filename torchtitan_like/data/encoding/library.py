"""Tokenizers as `transformers` builds them.

A model's tokenizer class may depart from its tokenizer.json, as Llama's does in the spaces after special tokens, and
only that class can read the older forms. The library takes seconds to import, so it is asked only where it may matter.
"""

import importlib.util
import json
from pathlib import Path
from typing import Any

import tokenizers

from torchtitan_like.console import notice
from torchtitan_like.data.encoding.tokenizer import END_OF_TEXT, HuggingFaceTokenizer
from torchtitan_like.errors import ConfigError, require_extra

MODEL_CONFIG = "config.json"
_PLAIN_CLASSES = (None, "PreTrainedTokenizerFast", "TokenizersBackend")
PROBES = (
    "The quick brown fox's jumps; I'LL say: \"don't\" (twice)!?",
    " 1 12 123 1234 1234567 3.14 x2 camelCaseHTML snake_case a/b\n/c",
    "def f(x):\n\tif x:\r\n        return  x   \n\n\n  end ",
    "na\u00efve cafe\u0301 \ufb01 \u2460 \u00a0\u4e2d\u6587\u3002\u043c\u0438\u0440 \u0939\u093f\u0902 \U0001f600",
    bytes(range(32, 256)).decode("latin-1"),
)
"""Texts on which tokenizers that split or normalise in different ways give different ids."""


def as_in_library(own: HuggingFaceTokenizer, name: str) -> HuggingFaceTokenizer:
    """Return the tokenizer that `transformers` makes of the files from which `own` was read.

    If both behave alike, `own` is kept, so that caches outlast the library's versions.
    """
    path, has_class = own.path, own.settings.get("tokenizer_class") not in _PLAIN_CLASSES
    if path is None or path.name != "tokenizer.json" or not (has_class or path.with_name(MODEL_CONFIG).is_file()):
        return own
    if importlib.util.find_spec("transformers") is None:
        if has_class and "Prepend" in str(own.backend.normalizer) and not own.settings.get("legacy"):
            notice(f"{path} has the `legacy` spaces after special tokens; the hf extra reads it as transformers does.")
        return own
    try:
        theirs = _load(path.parent, name, own.settings)
    except Exception:  # It needs code from the model's folder, or a class without a `tokenizers` backend.
        return own
    if _behaviour(theirs) == _behaviour(own):
        own.settings = theirs.settings
        return own
    theirs.path = path
    return theirs


def converted_by_library(path: Path, name: str, settings: dict[str, Any]) -> HuggingFaceTokenizer:
    """Let `transformers` convert vocab.json with merges.txt, vocab.txt or a SentencePiece model."""
    require_extra("transformers", "hf", f"{path}, without a tokenizer.json,")
    try:
        return _load(path.parent, name, settings)
    except Exception as error:  # Each class fails in its own way.
        raise ConfigError(
            f"transformers cannot convert {path} ({' '.join(str(error).split()):.200}); name its tokenizer_class in a "
            "tokenizer_config.json beside it, or give a tokenizer.json"
        ) from None


def _load(folder: Path, name: str, settings: dict[str, Any]) -> HuggingFaceTokenizer:
    import transformers

    verbosity, options = transformers.logging.get_verbosity(), {"trust_remote_code": False}
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    try:
        config_file = folder / MODEL_CONFIG
        kind = json.loads(config_file.read_bytes()).get("model_type") if config_file.is_file() else None
        if kind in transformers.CONFIG_MAPPING:
            options["config"] = config = transformers.AutoConfig.from_pretrained(folder, **options)
            config.name_or_path = name  # It corrects some models by their hub ids.
        elif kind is None and "tokenizer_class" not in settings and (folder / "merges.txt").is_file():
            options["tokenizer_type"] = "gpt2"  # type: ignore[assignment]
        theirs = transformers.AutoTokenizer.from_pretrained(folder, **options)
    finally:
        transformers.logging.set_verbosity(verbosity)
    named = {"bos_token": None, **theirs.special_tokens_map}
    named["eos_token"] = named.get("eos_token") or settings.get("eos_token") or named.get("sep_token") or END_OF_TEXT
    return HuggingFaceTokenizer(tokenizers.Tokenizer.from_str(theirs.backend_tokenizer.to_str()), settings | named)


def _behaviour(tokenizer: HuggingFaceTokenizer) -> tuple[Any, ...]:
    vocabulary = tokenizer.backend.get_vocab()
    words = " ".join(tokenizer.decode([id]) for id in sorted(vocabulary.values())[:: len(vocabulary) // 2000 + 1])
    around_markers = "".join(f"{token}a {token} b\n{token}\n" for token in sorted(tokenizer.added_tokens)[:500])
    ids = [list(each) for each in tokenizer.encode_with_specials([*PROBES, words, around_markers])]
    ends = tokenizer.start_ids, tokenizer.bos_id, tokenizer.eos_id
    return vocabulary, tokenizer.special_tokens, ends, ids, tokenizer.decode(ids[0])
