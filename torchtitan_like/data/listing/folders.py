"""Which of a folder's files are its data: those that the tool which wrote it would read. Names are relative to it."""

import json
import mimetypes
import posixpath
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import yaml
from fsspec.utils import glob_translate

from torchtitan_like.config.data import Source
from torchtitan_like.data.listing import file_names, layouts
from torchtitan_like.errors import ConfigError, did_you_mean

CARD = "README.md"
MAX_MANIFEST_BYTES = 2**24
_SHARDED = re.compile(r"data/([^/]+)-\d{5}-of-\d{5}[^/]*")  # As `push_to_hub` names them.
_BY_CHANCE = 0.1  # If no more of a folder's files name a split, it is not laid out in splits: "night train.txt".
_FILLERS = {"data", "set", "split", "part", "shard", "of", "gz", "zst", "xz", "bz", "tar", "txt", "csv"}
_TEXT_BESIDE_TOKENS = 10  # The text that tokens were made from may be so many times their size.
_LEAST_LOSS = 256  # Bytes.


def manifests_among(sizes: Mapping[str, int]) -> list[str]:
    """Return the files in which `datasets` says what a folder holds."""
    saved = {posixpath.join(posixpath.dirname(name), "state.json") for name in sizes if name.endswith(".arrow")}
    return [name for name in (CARD, *sorted(saved)) if len("---\n---\n") < sizes.get(name, 0) <= MAX_MANIFEST_BYTES]


@dataclass
class Folder:
    source: Source
    sizes: Mapping[str, int]
    manifests: Mapping[str, str]
    """The text of those that `manifests_among` names."""

    def data(self, for_validation: bool) -> list[str]:
        wanted = ("validation", "test") if for_validation else ("train",)
        if extensions := self.source.extensions:  # In source code, `tests` and `train.py` are no splits.
            return self._in_subset([name for name in self.sizes if layouts.has_extension(name, extensions)])
        scores = self._score_folders()
        names = self._as_saved([name for name in self.sizes if self._may_be_data(name) and not name.startswith(scores)])
        if declared := self._card_splits(names):
            return by_keyword(declared[""], wanted) if "" in declared else self._declared(declared, wanted)
        names = self._of_one_kind(self._without_archives(self._in_subset(names)))
        if declared := self._saved_splits(names):
            return self._declared(declared, wanted)
        return self._without_side_tables(by_keyword(names, wanted)) if for_validation else self._training_files(names)

    def _score_folders(self) -> tuple[str, ...]:
        """Dolma keeps each document's scores under `attributes/`, in a file of the same name as under `documents/`."""
        roots = {name.partition("documents/")[0] for name in self.sizes if "/documents/" in f"/{name}"}
        return tuple(f"{root}attributes/" for root in roots)

    def _without_archives(self, names: list[str]) -> list[str]:
        """An archive beside other data is most often what that was unpacked from."""
        names = [name for name in names if file_names.format_by_name(name) != "tar"] or names
        present = set(names)

        def is_unpacked_too(name: str) -> bool:
            is_archive = name.lower().endswith((".xz", ".bz2")) or file_names.format_by_name(name) == "tar"
            return is_archive and name.rpartition(".")[0] in present

        return [name for name in names if not is_unpacked_too(name)]

    def _of_one_kind(self, names: list[str]) -> list[str]:
        """Leave out the notes beside records, and the text beside the tokens that were made from it."""
        if self.source.format in ("chat", "ids"):
            names = [name for name in names if file_names.format_by_name(name) != "text"] or names
        may_be_tokens = self.source.format in ("auto", "uint16", "uint32")
        tokens = [name for name in names if may_be_tokens and file_names.format_by_name(name) == "tokens"]
        if indexed := [name for name in tokens if layouts.index_of(name) in self.sizes]:
            return indexed
        if tokens and (self.source.format.startswith("uint") or any(map(layouts.split_of, tokens))):
            return tokens
        return names

    def _training_files(self, names: list[str]) -> list[str]:
        """Go by the words in the paths, where nothing declares the splits."""
        splits, scores = _splits_by_name(names), self._score_folders()
        named = [name for name in names if splits[name] == "train"]
        kept = self._without_side_tables(named or [name for name in names if not splits[name]] or names)
        held_out = [name for name in names if named and splits[name]]
        self._refuse_losing_most(kept, {*held_out, *(name for name in self.sizes if name.startswith(scores))})
        return kept

    def _refuse_losing_most(self, kept: list[str], explained: set[str]) -> None:
        """Names and extensions are only guesses, so they may not leave out more than they take."""
        explained |= {
            *kept,
            *(other for name in kept for other in (layouts.index_of(name), layouts.mask_of(name)) if other),
        }
        lost = [name for name in self._in_subset(list(self.sizes)) if name not in explained and self._may_be_lost(name)]
        are_tokens = all(file_names.format_by_name(name) == "tokens" for name in kept)
        allowed = sum(self.sizes[name] for name in kept) * (_TEXT_BESIDE_TOKENS if are_tokens else 1)
        if kept and sum(self.sizes[name] for name in lost) > max(allowed, _LEAST_LOSS):
            largest, folder = max(lost, key=self.sizes.__getitem__), self.source.path.rstrip("/")
            raise ConfigError(
                f"{folder}: by names and extensions, {len(kept):,} of its files would be read, such as {kept[0]}, "
                f"but most of it left out, such as {largest}. Name the files that you mean with a glob, such as "
                f"'{folder}/**/*{posixpath.splitext(largest)[1]}', or with `extensions` in [[data.sources]]"
            )

    def _may_be_lost(self, name: str) -> bool:
        """Tell whether the user could have meant a file as data."""
        is_note = self.source.format in ("chat", "ids") and file_names.format_by_name(name) == "text"
        is_media = (mimetypes.guess_type(name)[0] or "").startswith(("image/", "audio/", "video/"))
        if name.endswith(".mds"):  # The reader refuses their index by the name of the format.
            return False
        return not (is_note or is_media or layouts.is_about_the_data(name) or layouts.is_by_product(name))

    def _may_be_data(self, name: str) -> bool:
        if layouts.is_about_the_data(name) or layouts.is_by_product(name):
            return False
        is_known = file_names.format_by_name(name) is not None
        return is_known or self.source.format not in ("auto", "chat", "ids")

    def _as_saved(self, names: list[str]) -> list[str]:
        """In each folder that `save_to_disk` wrote, keep only the files that `load_from_disk` reads."""
        for state in self.manifests.keys() - {CARD}:
            folder = posixpath.dirname(state)
            try:
                files = json.loads(self.manifests[state])["_data_files"]
                own = [posixpath.join(folder, file["filename"]) for file in files]
            except (ValueError, LookupError, TypeError):  # Another program's state.
                continue
            for name in set(own) - self.sizes.keys():
                raise ConfigError(f"{self.source.path} lacks {name}, which its {state} lists; copy the folder again")
            names = [name for name in names if posixpath.dirname(name) != folder] + own
        return names

    def _in_subset(self, names: list[str]) -> list[str]:
        if (subset := self.source.subset) is None:
            return names
        if own := [name for name in names if name.startswith(f"{subset}/")]:
            return own
        hint = did_you_mean(subset, {name.partition("/")[0] for name in names if "/" in name}) or "; remove it"
        raise ConfigError(
            f"subset = {subset!r} is neither a config nor a subfolder with data in {self.source.path}{hint}"
        )

    def _card_splits(self, names: list[str]) -> dict[str, list[str]]:
        """Return the files of each split that the dataset card lists for the chosen config."""
        configs, default = _card_configs(self.manifests.get(CARD, ""), f"{self.source.path.rstrip('/')}/{CARD}")
        chosen = self.source.subset or default
        if chosen is None:
            present = [name for name, splits in configs.items() if any(_matching(p, names) for p in splits.values())]
            if len(present) > 1:
                raise ConfigError(
                    f"{self.source.path} has {len(present)} subsets ({', '.join(present[:20])}); choose one with "
                    f'subset = "{present[0]}" in its [[data.sources]] entry, or name the files with a glob'
                )
            chosen = next(iter(present), "")
        splits = {split: _matching(patterns, names) for split, patterns in configs.get(chosen, {}).items()}
        return {split: files for split, files in splits.items() if files}

    def _saved_splits(self, names: list[str]) -> dict[str, list[str]]:
        """Return the splits that `DatasetDict.save_to_disk` or `push_to_hub` wrote, which may have any names."""
        pattern = re.compile("([^/]+)/.*") if "dataset_dict.json" in self.sizes else _SHARDED
        splits: dict[str, list[str]] = {}
        for found in filter(None, map(pattern.fullmatch, names)):
            splits.setdefault(found[1], []).append(found[0])
        return splits

    def _declared(self, splits: dict[str, list[str]], wanted: tuple[str, ...]) -> list[str]:
        for kind in wanted:
            alike = [split for split in splits if layouts.split_of(split) == kind]
            if len(alike := [split for split in alike if split in layouts.SPLITS] or alike) == 1:
                return splits[alike[0]]
        first, *others = splits.values()
        if not others:
            return first
        example = posixpath.commonprefix(first) + ("*" if len(first) > 1 else "")
        raise ConfigError(
            f"{self.source.path} has the splits {', '.join(splits)}, and no single one for {wanted[0]}; "
            f"name the files with a glob, such as {self.source.path.rstrip('/')}/{example}"
        )

    def _without_side_tables(self, names: list[str]) -> list[str]:
        """Leave out small CSV files beside a corpus of another kind, since they are its labels or lists."""
        tables = {name for name in names if file_names.format_by_name(name) == "csv"}
        is_main = self.source.format == "csv" or sum(self.sizes[n] * (1 if n in tables else -1) for n in names) >= 0
        return names if is_main else [name for name in names if name not in tables]


def _splits_by_name(names: list[str]) -> dict[str, str | None]:
    """Return the split that each file's name shows.

    A word such as `train` names a split in `train-00.jsonl`, but not in `The Great Train Robbery.txt`.
    """
    common = set.intersection(*(set(layouts.words_in(name)) for name in names)) if names else set()
    splits = {name: layouts.split_of(name, common) for name in names}
    stems = {name: _other_words(name) for name in names if splits[name]}
    alike = Counter(stems.values())
    has_training_split = any(splits[name] == "train" and (not stem or alike[stem] > 1) for name, stem in stems.items())
    for name, stem in stems.items():
        is_alone = stem and alike[stem] == 1
        is_title = is_alone and " " in name and len(stem) > 1
        # A lone `wiki_test.txt` stays out, since training on a test set is the worse mistake.
        is_by_chance = is_alone and splits[name] == "train" and not has_training_split
        if is_title or is_by_chance:
            splits[name] = None
    return splits


def _other_words(name: str) -> tuple[str, ...]:
    """Return the words that stand beside the split's, in the part of the path that names the split."""
    parts = (
        layouts.words_in(part.partition(".json")[0].removesuffix(file_names.extension(part)))
        for part in name.split("/")
    )
    words = next((words for words in parts if set(words) & layouts.SPLITS.keys()), [])
    return tuple(word for word in words if word not in layouts.SPLITS and word not in _FILLERS)


def by_keyword(names: list[str], wanted: tuple[str, ...]) -> list[str]:
    """Return the files whose names show a wanted split.

    As in `datasets`, files that name no split are then left out too.
    """
    common = set.intersection(*(set(layouts.words_in(name)) for name in names)) if names else set()  # human_eval-train
    splits = {name: layouts.split_of(name, common) for name in names}
    unnamed = [name for name in names if splits[name] is None]
    for kind in wanted:
        if own := [name for name in names if splits[name] == kind]:
            by_chance = kind == "train" and len(unnamed) >= (1 - _BY_CHANCE) * len(names)
            return own + unnamed if by_chance else own
    return unnamed or names


def _card_configs(card: str, path: str) -> tuple[dict[str, dict[str, list[str]]], str | None]:
    """Read a dataset card: each config's patterns by split, and the name of the default config.

    The split is "" where the files' names are to tell it.
    """
    front = re.match(r"\s*---\r?\n(.*?)\n---", card, re.DOTALL)
    if not front or not re.search("^configs:", front[1], re.MULTILINE):
        return {}, None
    try:
        listed = {str(config["config_name"]): config for config in yaml.safe_load(front[1])["configs"] or []}
        default = next((name for name, config in listed.items() if config.get("default") or name == "default"), None)
        return {name: _patterns(config) for name, config in listed.items()}, default
    except (yaml.YAMLError, LookupError, TypeError, AttributeError):
        raise ConfigError(f"{path} has `configs` that cannot be read; name the files with a glob") from None


def _patterns(config: dict[str, Any]) -> dict[str, list[str]]:
    def as_list(value: Any) -> list[Any]:
        return value if isinstance(value, list) else [value]

    splits: dict[str, list[str]] = {}
    unnamed = "train" if config.get("data_files") else ""
    for entry in as_list(config.get("data_files") or "**"):
        split, paths = (unnamed, entry) if isinstance(entry, str) else (str(entry["split"]), entry["path"])
        paths = [posixpath.normpath(posixpath.join(config.get("data_dir") or "", path)) for path in as_list(paths)]
        splits.setdefault(split, []).extend(paths)
    return splits


def _matching(patterns: list[str], names: list[str]) -> list[str]:
    regex = re.compile("|".join(glob_translate(re.sub(r"\*\*(?=[^/])", "**/*", pattern)) for pattern in patterns))
    return list(filter(regex.match, names))
