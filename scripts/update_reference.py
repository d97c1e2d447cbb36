"""Rewrites the generated ends of docs/api.md, docs/config.md and docs/migrating.md from the source."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from scripts.api_reference import api_page
from torchtitan_like.config import torchtitan
from torchtitan_like.config.reference import reference_page

DOCS = Path(__file__).resolve().parents[1] / "docs"


def torchtitan_keys() -> str:
    refused: dict[str, list[str]] = {}
    for key, (_, advice) in torchtitan.LACKING.items():
        refused.setdefault(advice, []).append(f"`{key}`")
    for key, (values, advice) in torchtitan.LACKING_VALUES.items():
        refused.setdefault(advice, []).append(f"`{key}` as {', '.join(f'`{value}`' for value in values)}")
    lines = ["### Tables of keys", "", "Generated from `config/torchtitan.py` by `scripts/update_reference.py`."]
    lines += ["", "| torchtitan | here |", "|---|---|"]
    lines += [f"| `{theirs}` | `{ours}` |" for theirs, ours in torchtitan.RENAMED.items()]
    lines += ["", "| refused | instead |", "|---|---|"]
    lines += [f"| {', '.join(keys)} | {advice} |" for advice, keys in refused.items()]
    return "\n".join(lines) + "\n"


GENERATED = {"api.md": api_page, "config.md": reference_page, "migrating.md": torchtitan_keys}

if __name__ == "__main__":
    for name, generate in GENERATED.items():
        page, end = DOCS / name, generate()
        heading = end.splitlines(keepends=True)[0]
        page.write_text(page.read_text(encoding="utf-8").partition(heading)[0] + end, encoding="utf-8")
