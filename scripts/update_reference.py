"""Rewrites the reference at the end of docs/config.md from the schema."""

from pathlib import Path

from torchtitan_like.config.reference import reference_page

if __name__ == "__main__":
    page, reference = Path(__file__).resolve().parents[1] / "docs" / "config.md", reference_page()
    heading = reference.splitlines(keepends=True)[0]
    page.write_text(page.read_text(encoding="utf-8").partition(heading)[0] + reference, encoding="utf-8")
