"""The model card: how to load an export, its final metrics, and the config that made it."""

import json
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

import tomli
import tomli_w

from torchtitan_like.redact import redact
from torchtitan_like.version import __version__

_FIGURES = re.compile(r"loss|val_loss(/.*)?|val_bits_per_byte(/.*)?|grad_norm|tokens_per_second")
_CARD = """\
---
library_name: {library}
pipeline_tag: {pipeline}
tags:
- torchtitan-like
---

# {title}

{size}, trained for {step:,} steps on {tokens:,} tokens with torchtitan-like {version}.{start}

## Use

{usage}

## Final metrics

{metrics}

## The run's config

{config}
"""
_USAGE = """\
from transformers import {auto}, AutoTokenizer

place = "THIS_FOLDER_OR_REPOSITORY"
tokenizer = AutoTokenizer.from_pretrained(place{trust})
model = {auto}.from_pretrained(place{trust})
"""
_ADAPTER_USAGE = """\
from peft import PeftModel
from transformers import {auto}, AutoTokenizer

place = "THIS_FOLDER_OR_REPOSITORY"
tokenizer = AutoTokenizer.from_pretrained(place)
model = PeftModel.from_pretrained({auto}.from_pretrained({base}{trust}), place)
"""


def model_card(
    *,
    title: str,
    parameters: int,
    step: int,
    tokens: int,
    config_toml: str,
    records: Iterable[Mapping[str, Any]],
    is_causal: bool,
    has_code: bool,
    base_model: str | None,
    trouble: str = "",
    start: str | None = None,
) -> bytes:
    """`records` are the run's logged lines. With a `base_model`, the export is an adapter for it.

    `start` is the model or run whose weights the run began with.
    """
    auto = "AutoModelForCausalLM" if is_causal else "AutoModelForMaskedLM"
    usage = (_ADAPTER_USAGE if base_model else _USAGE).format(
        auto=auto, base=json.dumps(base_model), trust=", trust_remote_code=True" if has_code else ""
    )
    latest = {
        name: f"{name} = {math.nan if value is None else value:.6g}  (step {record['step']})"
        for record in records
        for name, value in record.items()
        if record["step"] <= step and _FIGURES.fullmatch(name) and isinstance(value, int | float | None)
    }
    latest |= {"": f"The run was not healthy at this step: {trouble}."} if trouble else {}
    return _CARD.format(
        library="peft" if base_model else "transformers",
        pipeline="text-generation" if is_causal else "fill-mask",
        title=re.sub(r"[^\w .-]", " ", title),
        size=f"{'An adapter for a' if base_model else 'A'} model of {parameters:,} parameters",
        step=step,
        tokens=tokens,
        version=__version__,
        start=f" It started from `{re.sub(r'[`<>]|[^ -~]', '?', redact(start))}`." if start else "",
        usage=_fenced("python", usage),
        metrics=_fenced("text", "\n".join(latest.values())) if latest else "The checkpoint came without its metrics.",
        config=_fenced("toml", tomli_w.dumps(redact(tomli.loads(config_toml)))),
    ).encode()


def _fenced(language: str, text: str) -> str:
    """The fence is longer than any run of backticks in the text, which therefore stays text."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{redact(text).strip()}\n{fence}"
