"""The model card: how to load an export, its final metrics, and the config that made it."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from torchtitan_like import __version__
from torchtitan_like.snapshot.redact import redact

_FIGURES = re.compile(r"loss|val_loss(/.*)?|val_bits_per_byte(/.*)?|grad_norm|tokens_per_second")
_CARD = """\
---
library_name: {library}
pipeline_tag: {pipeline}
tags:
- torchtitan-like
---

# {title}

{size}, trained for {step:,} steps on {tokens:,} tokens with torchtitan-like {version}.

## Use

```python
{usage}
```

## Final metrics

{metrics}

## The run's config

{config}
"""


def model_card(
    *,
    title: str,
    parameters: int,
    step: int,
    tokens: int,
    config_toml: str,
    records: Sequence[Mapping[str, Any]],
    hf_config: Mapping[str, Any] | None,
) -> bytes:
    """`records` are the run's logged lines. With no `hf_config`, the export is an adapter."""
    is_masked = "AutoModelForMaskedLM" in (hf_config or {}).get("auto_map", ())
    auto = "AutoPeftModelForCausalLM" if hf_config is None else f"AutoModelFor{'Masked' if is_masked else 'Causal'}LM"
    library = "peft" if hf_config is None else "transformers"
    trust = ", trust_remote_code=True" if "auto_map" in (hf_config or {}) else ""
    usage = [
        *([f"from {library} import {auto}"] * (hf_config is None)),
        f"from transformers import {f'{auto}, ' * (hf_config is not None)}AutoTokenizer\n",
        'place = "THIS_FOLDER_OR_REPOSITORY"',
        f"tokenizer = AutoTokenizer.from_pretrained(place{trust})",
        f"model = {auto}.from_pretrained(place{trust})",
    ]
    latest = {
        name: f"{name} = {value:.6g}  (step {record['step']})"
        for record in records
        for name, value in record.items()
        if record["step"] <= step and _FIGURES.fullmatch(name) and isinstance(value, int | float)
    }
    return _CARD.format(
        library=library,
        pipeline="fill-mask" if is_masked else "text-generation",
        title=re.sub(r"[^\w .-]", " ", title),
        size=f"A{'n adapter for a' * (hf_config is None)} model of {parameters:,} parameters",
        step=step,
        tokens=tokens,
        version=__version__,
        usage="\n".join(usage),
        metrics=_fenced("text", "\n".join(latest.values())) if latest else "The checkpoint came without its metrics.",
        config=_fenced("toml", config_toml),
    ).encode()


def _fenced(language: str, text: str) -> str:
    """The fence is longer than any run of backticks in the text, which therefore stays text."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{redact(text).strip()}\n{fence}"
