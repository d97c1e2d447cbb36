"""The way in from Hugging Face and the way out to it. See docs/huggingface.md."""

from torchtitan_like.hub.importing import check_import, fetch_import, import_weights, resolve_import, resolve_tokenizer
from torchtitan_like.model.adapter import TableAdapter

__all__ = ["TableAdapter", "check_import", "fetch_import", "import_weights", "resolve_import", "resolve_tokenizer"]
