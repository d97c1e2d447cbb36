"""From the user's files to each step's batch: readers, tokenizer, token store, sample order, loader."""

from torchtitan_like.data.loader import build_dataloader
from torchtitan_like.data.sources import is_local
from torchtitan_like.data.tokenizer_files import build_tokenizer, load_tokenizer
from torchtitan_like.data.validation_set import ValidationSet, open_validation_sets

__all__ = ["ValidationSet", "build_dataloader", "build_tokenizer", "is_local", "load_tokenizer", "open_validation_sets"]
