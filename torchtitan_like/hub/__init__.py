"""The way in from Hugging Face and the way out to it. See docs/huggingface.md."""

from torchtitan_like.hub.adapter import TableAdapter
from torchtitan_like.hub.importing import check_import, fetch_import, import_weights, resolve_import, resolve_tokenizer

__all__ = ["TableAdapter", "check_import", "fetch_import", "import_weights", "resolve_import", "resolve_tokenizer"]
