"""A folder gives the files that the tool which wrote it would read."""

import os

import pytest

from tests.data.corpora import byte_tokens, tokens_of, write
from tests.tiny import tiny_config
from torchtitan_like.config.data import Source
from torchtitan_like.data.listing.files import list_files
from torchtitan_like.data.opening import opener_class
from torchtitan_like.data.sources import training_sources
from torchtitan_like.errors import ConfigError

INDICES = "corpus/cache/GPTDataset_indices/0123-GPTDataset-train-"
MEGATRON = f"corpus.bin corpus.idx corpus.jsonl {INDICES}shuffle_index.npy {INDICES}description.txt"
BOOKS = " ".join(f"book{number}.txt" for number in range(20))
CARD = """---
configs:
- config_name: en
  data_files:
  - split: train
    path: en/a*
  - split: test
    path: [en/b.jsonl]
- config_name: de
  data_dir: de
---
"""


def make(folder, names):
    for name in names.split():
        write(folder / name, CARD.encode() if name == "README.md" else b"data")
    return folder


def listed(path, root=None, for_validation=False, **source):
    files = list_files(Source(path=str(path), **source), for_validation)
    return " ".join(os.path.relpath(file.path, root or path) for file in files)


@pytest.mark.parametrize(
    ("names", "training", "validation"),
    [
        ("train.jsonl eval.jsonl", "train.jsonl", "eval.jsonl"),
        ("training/a.txt testing/a.txt dev/train.txt", "training/a.txt", "dev/train.txt"),
        ("train.csv train_eval.csv evaluation.csv all.csv", "train.csv", "evaluation.csv train_eval.csv"),
        ("human_eval-train.arrow human_eval-test.arrow cache-0a1b.arrow", "human_eval-train.arrow", None),
        ("a.jsonl b.jsonl val.jsonl", "a.jsonl b.jsonl", "val.jsonl"),
        (f"{BOOKS} night_train.txt", " ".join(sorted(BOOKS.split())) + " night_train.txt", None),
        ("data/train-00000-of-00001.pq data/train_more-00000-of-00001.pq", "data/train-00000-of-00001.pq", None),
        ("input.txt train.bin val.bin meta.pkl", "train.bin", "val.bin"),
        ("s/a.json s_train.bin s_val.bin gpt2_tokenizer.bin", "s_train.bin", "s_val.bin"),
        (MEGATRON, "corpus.bin", None),
        ("0.ds 0.ds.index 0.ds.metadata logs/executor.json", "0.ds", None),
        ("00000.jsonl.gz logs/executor.json logs/stats.json logs/stats/00000.json", "00000.jsonl.gz", None),
        ("part-0.npy part-0.csv.gz tokenizer/tokenizer.json", "part-0.npy", None),
        ("a.txt b.txt labels.csv config.json", "a.txt b.txt", None),
    ],
)
def test_a_folder_gives_its_split_without_indices_caches_and_metadata(tmp_path, names, training, validation):
    assert listed(make(tmp_path, names)) == training
    assert validation is None or listed(tmp_path, for_validation=True) == validation


@pytest.mark.parametrize("name", ["corpus", "corpus/", "corpus*.[bi]??", "corpus.idx"])
def test_a_megatron_prefix_is_its_pair_even_when_it_is_a_folder_too(tmp_path, name):
    assert listed(f"{make(tmp_path, MEGATRON)}/{name}", tmp_path) == "corpus.bin"


def test_a_saved_dataset_gives_the_rows_that_datasets_loads(tmp_path):
    import datasets

    splits = {name: datasets.Dataset.from_dict({"text": [f"{name} 1", f"{name} 2"]}) for name in ("train", "held")}
    datasets.DatasetDict(splits).save_to_disk(folder := tmp_path / "saved")
    datasets.load_from_disk(folder).map(lambda row: {"text": "changed"}).shuffle()
    write(folder / "train" / "older.arrow", (folder / "held" / "data-00000-of-00001.arrow").read_bytes())
    assert tokens_of(tmp_path, folder) == tokens_of(tmp_path, folder / "train") == byte_tokens(["train 1", "train 2"])
    (folder / "train" / "data-00000-of-00001.arrow").unlink()
    with pytest.raises(ConfigError, match="lacks train/data-00000-of-00001.arrow"):
        tokens_of(tmp_path, folder)


def test_a_card_with_several_subsets_asks_for_one(tmp_path):
    make(tmp_path, "README.md en/a1.jsonl en/a2.jsonl en/b.jsonl de/train.jsonl de/test.jsonl")
    with pytest.raises(ConfigError, match='has 2 subsets .* subset = "en"'):
        listed(tmp_path)
    assert listed(tmp_path, subset="en") == "en/a1.jsonl en/a2.jsonl"
    assert listed(tmp_path, for_validation=True, subset="en") == "en/b.jsonl"
    assert listed(tmp_path, subset="de") == "de/train.jsonl"
    with pytest.raises(ConfigError, match="did you mean en"):
        listed(tmp_path, subset="eng")


def test_a_corpus_by_name_may_lie_elsewhere(tmp_path):
    def source(name, path):
        (found,) = training_sources(
            tiny_config(tmp_path, {"training.dataset": name, "training.dataset_path": path})
        ).items()
        return found

    clone = make(tmp_path / "c4", "en/c4-train.0.json.gz en/c4-validation.0.json.gz en.noclean/c4-train.0.json.gz")
    assert [file.path for file in list_files(source("c4", str(clone))[1])] == [f"{clone}/en/c4-train.0.json.gz"]
    assert source("c4", "allenai/c4")[1].path == "hf://datasets/allenai/c4/en/c4-train.*.json.gz"
    assert source("mine", "a.txt") == ("mine", Source(path="a.txt", name="mine"))


def test_source_code_is_taken_by_its_extensions_and_has_no_splits(tmp_path):
    files = {"tests/test_a.py": '{"a": 1}\n', "train.py": "import a\n", "lib.RS": "fn f() {}\n", "a.lock": "x"}
    for name, text in files.items():
        write(tmp_path / "code" / name, text.encode())
    with pytest.raises(ConfigError, match=r'extensions = \["py"\]'):
        tokens_of(tmp_path, tmp_path / "code")
    expected = byte_tokens(files[name] for name in ("lib.RS", "tests/test_a.py", "train.py"))
    assert tokens_of(tmp_path, tmp_path / "code", extensions=["py", ".rs"]) == expected


def test_json_and_tables_are_text_among_source_code_and_records_on_their_own(tmp_path):
    files = {"a.js": "let a\n", "b.csv": "text\nrow\n", "c.json": '{"text": "record"}\n'}
    for name, text in files.items():
        write(tmp_path / "code" / name, text.encode())
    assert tokens_of(tmp_path, tmp_path / "code", extensions=["js", "csv", "json"]) == byte_tokens(files.values())
    assert tokens_of(tmp_path, tmp_path / "code", extensions=["csv", ".json"]) == byte_tokens(["row", "record"])


def test_notes_beside_chats_are_left_out(tmp_path):
    assert listed(make(tmp_path, "NOTES.txt chats.jsonl"), format="chat") == "chats.jsonl"


@pytest.mark.parametrize(
    ("names", "is_said"), [("val.txt test.txt", True), ("eval/a.pq", True), ("a.txt dev.txt", False)]
)
def test_a_folder_that_has_only_held_out_splits_says_so(tmp_path, capsys, names, is_said):
    listed(make(tmp_path, names), for_validation=True)
    assert "no training split" not in capsys.readouterr().err
    listed(tmp_path)
    assert ("no training split" in capsys.readouterr().err) == is_said


@pytest.mark.parametrize(
    ("sizes", "training"),
    [
        ({"Emma.txt": 1, "The Great Train Robbery.txt": 9, "The Turing Test.txt": 1}, 3),
        ({"emma.txt": 1, "night_train.txt": 1}, 2),
        ({"wiki.train.txt": 2, "wiki.test.txt": 9, "notes.txt": 1, "cover.png": 9}, 1),
        ({"train.jsonl": 1, "books/a.jsonl": 2}, None),
        ({"index.md": 1, "dev/guide.md": 2}, None),
        ({"notes.txt": 1, "corpus.jsonl.lz4": 2}, None),
        ({"a.bin": 1, "a.idx": 1, "corpus.jsonl": 99}, None),
    ],
)
def test_no_guess_leaves_out_most_of_a_folder(tmp_path, sizes, training):
    for name, size in sizes.items():
        write(tmp_path / name, b"data" * 250 * size)
    source = Source(path=str(tmp_path))
    if training:
        assert len(list_files(source)) == training
    else:
        with pytest.raises(ConfigError, match="most of it left out.*with a glob"):
            list_files(source)
        assert len(opener_class(2).list_files(source, False)) == 1  # A run that began so goes on.


def test_archives_are_data_unless_they_lie_unpacked_beside_and_an_earlier_run_takes_none(tmp_path):
    for name in ("a.jsonl", "a.jsonl.xz", "b.jsonl.bz2", "all.tar.gz", "web/0.tar"):
        write(tmp_path / name, b"data")
    for folder, rules, expected in (
        ("", 3, ["a.jsonl", "b.jsonl.bz2"]),
        ("", 2, ["a.jsonl"]),
        ("web", 3, ["web/0.tar"]),
    ):
        found = opener_class(rules).list_files(Source(path=str(tmp_path / folder)), False)
        assert [file.path for file in found] == [str(tmp_path / name) for name in expected]
