"""How tools lay out a folder of data: its splits, its indices and caches, and the files that belong together."""

import re
from collections.abc import Collection, Iterable

from torchtitan_like.data.listing.file_names import COMPRESSED

SPLITS = {
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
    **dict.fromkeys(("train", "training"), "train"),
}
"""The words of `datasets`. In a name with two of them, the earlier one here counts."""
_INDEXES = {".bin": ".idx", ".BIN": ".IDX", ".ds": ".ds.index", ".npy": ".csv.gz"}  # Megatron, datatrove, OLMo.
_MASKS = {r"\.ds$": ".ds.loss", r"token_ids(?=[^/]*\.npy$)": "labels_mask", r"input_ids(?=[^/]*\.npy$)": "label_mask"}
_BY_PRODUCTS = re.compile(
    r"/cache-[0-9a-f]+(_\d+_of_\d+)?\.arrow$"  # `datasets` keeps each transform's result beside the data.
    r"|Dataset_indices/|Dataset-\w+-(\w+_index\.npy|description\.txt)$|_(doc|sample|shuffle)_idx\.npy$"  # Megatron
    r"|\.ds\.metadata$|/stats/\d+\.json$"  # datatrove
)
_ABOUT_THE_DATA = re.compile(
    r"/(readme|licen[cs]e|dataset_(infos?|dict|statistics)|state|config|stats|executor|ranks_to_run|special_tokens_map"
    r"|tokenizer(_config)?|added_tokens)(\.md|\.txt|\.json)?$|/(vocab\.json|merges\.txt|metadata\.(json|csv))$",
    re.IGNORECASE,
)


def has_extension(name: str, extensions: Collection[str]) -> bool:
    endings = tuple(f".{each.lower().lstrip('*.')}{packed}" for each in extensions for packed in ("", *COMPRESSED))
    return name.lower().endswith(endings)


def index_of(name: str) -> str | None:
    """Return the name of the file that would say where a token file's documents end."""
    stem, dot, last = name.rpartition(".")
    return stem + _INDEXES[dot + last] if dot + last in _INDEXES else None


def mask_of(name: str) -> str | None:
    """Return the name of the file that would say which of a token file's tokens are trained."""
    if not name.endswith((".ds", ".npy")):  # A listing may have 100,000 names.
        return None
    return next((re.sub(tokens, mask, name) for tokens, mask in _MASKS.items() if re.search(tokens, name)), None)


def is_by_product(name: str) -> bool:
    """Tell whether it is an index or a cache that only looks like data."""
    return bool(_BY_PRODUCTS.search(f"/{name}"))


def is_about_the_data(name: str) -> bool:
    return bool(_ABOUT_THE_DATA.search(f"/{name}"))


def is_hidden(name: str) -> bool:
    return name.startswith((".", "__MACOSX", "__pycache__"))


def words_in(name: str) -> list[str]:
    return re.findall("[a-z]+", name.lower())


def split_of(name: str, common: Iterable[str] = ()) -> str | None:
    """Return the split that a path's outermost part names. The `common` words are passed over, once each."""
    unseen = list(common)
    for part in name.split("/"):
        words = words_in(part)
        for word in set(words) & set(unseen):
            words.remove(word)
            unseen.remove(word)
        if found := [split for word, split in SPLITS.items() if word in words]:
            return found[0]
    return None
