"""Refusing a source's settings where they do not fit its files."""

from torchtitan_like.config.data import Source
from torchtitan_like.data.listing.files import DataFile
from torchtitan_like.data.opening import Opener
from torchtitan_like.data.preparing.recipe import TEXT_FIELD, Recipe
from torchtitan_like.errors import ConfigError


def check_settings(opener: Opener, source: Source) -> None:
    """`source` is as the config gives it."""
    name, files, recipe = opener.name, opener.files, opener.recipe
    check_text_field(recipe, files)
    if recipe.pairs and opener.config.data.decontaminate:
        raise ConfigError("data.decontaminate drops single documents, which would break up pairs; remove it")
    if recipe.pairs and (source.dedup or source.format == "ids" or any(map(recipe.holds_tokens, files))):
        raise ConfigError(f"data.pairs takes records of text, without dedup; change the source {name}")
    if source.where:
        from torchtitan_like.data.cleaning.where import condition_of

        condition_of(source.where)
    if source.fim_rate:
        from torchtitan_like.data.cleaning.fim import check_source

        check_source(name, files, recipe)
    if source.may_drop and recipe.kind != "chat":
        raise ConfigError(f"{name} has may_drop, which is for chats and other examples; remove it")
    if source.eos_id is not None and not any(map(recipe.holds_tokens, files)):
        raise ConfigError(f"{name} has an eos_id, which is for ready-made tokens in files of their own; remove it")
    if source.parse_special_tokens and (recipe.kind == "ids" or all(map(recipe.holds_tokens, files))):
        raise ConfigError(f"{name} has parse_special_tokens, which is for text, and holds token ids; remove it")
    if recipe.source.parse_special_tokens and recipe.encoder and not recipe.encoder.special_tokens:
        raise ConfigError("parse_special_tokens needs a tokenizer from model.tokenizer; this spec brings its own")


def check_text_field(recipe: Recipe, files: list[DataFile]) -> None:
    if recipe.source.where and not all(recipe.has_fields(f) and recipe.format_of(f) != "wikitext" for f in files):
        raise ConfigError(f"where is for JSON, CSV or tables, and {recipe.source.path} has other files; remove it")
    for key, is_set in (("text_field", recipe.source.text_field != TEXT_FIELD), ("fields", recipe.source.fields)):
        if is_set and not any(map(recipe.has_fields, files)):
            raise ConfigError(
                f"{key} = {getattr(recipe.source, key)!r} is for JSON, CSV or a table, and {recipe.source.path} holds "
                'plain text or tokens; remove it, or set the source\'s format, such as "jsonl"'
            )
