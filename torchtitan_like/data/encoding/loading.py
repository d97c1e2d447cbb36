"""From what `model.tokenizer` says to a tokenizer."""

import os
from typing import Any

from torchtitan_like.capabilities import declares
from torchtitan_like.checkpoint.stored_run import stored_run_of
from torchtitan_like.config import JobConfig
from torchtitan_like.data.encoding.tokenizer import ByteTokenizer, HuggingFaceTokenizer, RankedTokenizer
from torchtitan_like.errors import ConfigError

Tokenizer = HuggingFaceTokenizer | RankedTokenizer


@declares("loads_named_tokenizer")
def build_tokenizer(job_config: JobConfig) -> Tokenizer:
    """Load the tokenizer that `model.tokenizer` names."""
    model, data = job_config.model, job_config.data
    try:
        tokenizer = load_tokenizer(model.tokenizer or model.hf_assets_path or "bytes")
    except ConfigError as error:
        raise ConfigError(f"model.{'tokenizer' if model.tokenizer else 'hf_assets_path'}: {error}") from None
    if isinstance(tokenizer, HuggingFaceTokenizer):
        stored_run = stored_run_of(job_config)
        if run := stored_run.own_checkpoint or stored_run.initial_checkpoint:
            tokenizer = as_trained(tokenizer, run.tokenizer)
    if data.chat_template or data.chat_template_kwargs:
        from torchtitan_like.data.encoding.tokenizer_files import set_chat_template

        set_chat_template(tokenizer.settings, data)
    return tokenizer


def load_tokenizer(name: str | os.PathLike[str]) -> Tokenizer:
    """Load `bytes`, `tiktoken:NAME`, or the tokenizer in a file, a folder, a URL or a hub repository."""
    name = str(name)
    if name.lower() == "bytes":
        return ByteTokenizer()
    if name.lower().startswith("tiktoken:"):
        from torchtitan_like.data.encoding.ranks import named_tiktoken

        return named_tiktoken(name.partition(":")[2])
    from torchtitan_like.data.encoding.tokenizer_files import read_tokenizer

    return read_tokenizer(name)


def as_trained(tokenizer: Any, fingerprint: str | None) -> Any:
    """Return the reading of the tokenizer's files that has the fingerprint of some weights, or else the tokenizer."""
    if fingerprint is None or not getattr(tokenizer, "path", None) or tokenizer.fingerprint == fingerprint:
        return tokenizer
    from torchtitan_like.data.migration.tokenizer import with_fingerprint

    return with_fingerprint(tokenizer, fingerprint) or tokenizer
