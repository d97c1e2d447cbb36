"""`tokenizer train`: make a new BPE tokenizer."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from torchtitan_like.cli.parser import Parser, positive_int
from torchtitan_like.config.data import Source
from torchtitan_like.config.load import load_config, shipped_configs


def _is_config(path: str) -> bool:
    return path.lower().endswith(".toml") or (path.lower() in shipped_configs() and not Path(path).exists())


def main(arguments: Sequence[str]) -> int:
    parser = Parser("tokenizer", overrides=True)
    parser.add_argument("action", choices=["train"])
    parser.add_argument("data", nargs="+", help="files, folders, globs, URLs or a corpus's name; or one config")
    parser.add_argument("--out", default="tokenizer", help="the folder to write (default: tokenizer)")
    parser.add_argument("--vocab-size", type=positive_int, default=32768, help="with special tokens (default: 32768)")
    parser.add_argument("--special-token", action="append", default=[], help="one more special token; may be repeated")
    parser.add_argument("--text-field", default="text", help="the field that holds the text (default: text)")
    parser.add_argument("--max-characters", type=positive_int, default=10**9, help="text to read (default: a billion)")
    parser.add_argument("--on-error", choices=["stop", "skip"], default="stop", help="what a broken record does")
    options = parser.parse(arguments)
    if not all(path.strip() for path in [*options.data, options.out]):
        parser.error("a path is empty")

    configs = [path for path in options.data if _is_config(path)]
    if configs and (len(options.data) > 1 or options.text_field != "text"):
        parser.error(f"{configs[0]} gives the sources and their fields, so give no other data and no --text-field")
    if options.overrides and not configs:
        parser.error(f"{options.overrides[0]} changes a config, and none is given")

    from torchtitan_like.tools.train_tokenizer import text_sources, train_tokenizer

    sources = [Source(path=path, text_field=options.text_field) for path in options.data]
    out, skip = Path(options.out).expanduser(), options.on_error == "skip"
    if configs:
        config = load_config(configs[0], options.overrides)
        sources, skip = text_sources(config), skip or config.data.on_error == "skip"
    tokenizer = train_tokenizer(sources, out, options.vocab_size, options.special_token, options.max_characters, skip)
    print(
        f"wrote a tokenizer of {tokenizer.vocab_size:,} tokens; use it with --model.tokenizer {shlex.quote(str(out))}"
    )
    return 0
