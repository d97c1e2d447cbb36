import bz2
import codecs
import csv
import gzip
import io
import json
import lzma
import os
import tracemalloc

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.data.corpora import all_tokens, byte_tokens, config_for, jsonl, loader_for, tokens_of, write
from torchtitan_like.data import load_tokenizer, open_validation_sets
from torchtitan_like.data.reading import json_files, readers
from torchtitan_like.data.reading.readers import Reader
from torchtitan_like.data.reading.unpacking import RecordFaults
from torchtitan_like.errors import ConfigError

TEXTS = ["first\nof three", "na\u00efve \u4e2d\u6587 \U0001f600 \u2028", "last"]
PROSE = "A title\n\n  na\u00efve text, indented\nthe end\n"


def zstd(data):
    return pa.compress(data, "zstd", asbytes=True)


def table_file(kind, values=TEXTS):
    table, sink = pa.table({"id": range(len(values)), "text": values}), io.BytesIO()
    if kind == "parquet":
        pq.write_table(table, sink, row_group_size=2)
    else:
        with getattr(pa.ipc, kind)(sink, table.schema) as writer:
            writer.write_table(table, max_chunksize=2)
    return sink.getvalue()


def csv_file(separator=","):
    writer = csv.writer(sink := io.StringIO(), delimiter=separator, lineterminator="\n")
    writer.writerows([("id", "Text"), *enumerate(TEXTS)])
    return sink.getvalue().encode()


LONG_WINDOW = b"\x28\xb5\x2f\xfd\x00\xa8"  # The header of a frame from `zstd --long=31`.


def pieces(data, name, skip=False, format="auto"):
    faults = RecordFaults(name, skip)
    return list(Reader(faults, format).pieces(io.BufferedReader(io.BytesIO(data)), "text")), faults


SAVED_AS = {
    "clean": lambda data: data,
    "bom": lambda data: codecs.BOM_UTF8 + data,
    "crlf": lambda data: data.replace(b"\n", b"\r\n"),
    "cr": lambda data: data.replace(b"\n", b"\r"),
    "utf-16": lambda data: data.replace(b"\n", b"\r\n").decode().encode("utf-16"),
    "utf-16 without a bom": lambda data: data.decode().encode("utf-16-be"),
    "blank lines": lambda data: b"\n \n" + data.replace(b"}\n", b"}\n\n") + b"\n\t\n",
    "no last newline": lambda data: data[:-1],
    "gzip": lambda data: gzip.compress(data[:9]) + gzip.compress(data[9:]),
    "zstd": lambda data: zstd(data[:9]) + zstd(data[9:]),
    "xz": lambda data: lzma.compress(data[:9]) + lzma.compress(data[9:]),
    "bzip2": lambda data: bz2.compress(data[:9], 1) + bz2.compress(data[9:]),
}


@pytest.mark.parametrize("way", SAVED_AS)
def test_a_file_as_people_save_it_gives_the_clean_files_tokens(tmp_path, way):
    suffix = {"gzip": ".GZ", "zstd": ".zst", "xz": ".xz", "bzip2": ".bz2"}.get(way, "")
    array = (json.dumps([{"text": text} for text in TEXTS], indent=1, ensure_ascii=False) + "\n").encode()
    files = [("My Data.JSONL", jsonl(TEXTS), TEXTS), ("\u00e9 [1].TXT", PROSE.encode(), [PROSE])]
    for name, clean, texts in [*files, ("a.Json", array, TEXTS), ("a.csv", csv_file(), TEXTS)]:
        path = write(tmp_path / f"a folder{name[-3:]}" / (name + suffix), SAVED_AS[way](clean))
        assert tokens_of(tmp_path, path) == tokens_of(tmp_path, path.parent) == byte_tokens(texts)


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.parquet", table_file("parquet")),
        ("a.parquet.gz", gzip.compress(table_file("parquet"))),
        ("a.arrow", table_file("new_file")),
        ("a.arrow", table_file("new_stream")),
        ("a.arrow.zst", zstd(table_file("new_stream"))),
        ("a.arrow", table_file("new_file", pa.array(TEXTS).dictionary_encode())),
        ("parquet without a name", table_file("parquet")),
        ("json without a name", jsonl(TEXTS)),
        ("a.json", jsonl(TEXTS, field="Text")),
        ("array.json", json.dumps([{"text": text} for text in TEXTS]).encode()),
        ("indented.json", json.dumps([{"text": text} for text in TEXTS], indent=2).encode("utf-16")),
        ("strings.json.gz", gzip.compress(json.dumps(TEXTS).encode())),
        ("from jq.json", "\n".join(json.dumps({"text": text}, indent=2) for text in TEXTS).encode()),
        ("a.csv", csv_file()),
        ("a.tsv", csv_file("\t")),
        ("from excel.CSV", b"sep=;\n" + csv_file(";") + b";\n;\n"),
        ("long.jsonl.zst", LONG_WINDOW + (len(jsonl(TEXTS)) << 3 | 1).to_bytes(3, "little") + jsonl(TEXTS)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_every_format_gives_the_same_tokens(tmp_path, name, data):
    assert tokens_of(tmp_path, write(tmp_path / name, data)) == byte_tokens(TEXTS)


def test_a_long_array_is_read_in_windows_and_each_record_knows_its_line(monkeypatch):
    monkeypatch.setattr(json_files, "_AHEAD", 64)
    texts = ["x" * size for size in range(1, 200, 7)]
    found, _ = pieces(json.dumps([{"n": 1234.5, "text": text} for text in texts], indent=1).encode(), "a.json")
    assert [(piece.text, piece.line) for piece in found] == [(text, 2 + 4 * n) for n, text in enumerate(texts)]


@pytest.mark.parametrize("field", ["doc.body", "doc.parts.1", "a.b"])
def test_a_field_may_lie_inside_another(tmp_path, field):
    rows = [{"doc": {"body": text, "parts": ["", text]}, "a.b": text} for text in TEXTS]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    for path in (tmp_path / "a.parquet", write(tmp_path / "a.json", json.dumps(rows).encode())):
        assert tokens_of(tmp_path, path, text_field=field) == byte_tokens(TEXTS)
        with pytest.raises(ConfigError, match="its fields are 'doc.body', 'doc.parts', 'a.b'"):
            tokens_of(tmp_path, path)


def test_lines_makes_each_line_a_document(tmp_path):
    path = write(tmp_path / "a.txt", b"one\r\n\r\ntwo")
    assert tokens_of(tmp_path, path, format="lines") == byte_tokens(["one", "two"])


def test_a_folder_gives_its_data_files_in_order_and_a_glob_whatever_it_names(tmp_path):
    for name in ("b/two.txt", "a.txt", "README.md", ".hidden.txt", "state.json", "b/code.py"):
        write(tmp_path / "data" / name, name.encode())
    (tmp_path / "data" / "b" / "loop").symlink_to(tmp_path / "data")
    assert tokens_of(tmp_path, tmp_path / "data") == byte_tokens(["a.txt\n", "b/two.txt\n"])
    assert tokens_of(tmp_path, tmp_path / "data" / "*" / "*.py") == byte_tokens(["b/code.py\n"])


def test_a_folder_of_splits_gives_training_and_validation_each_their_own(tmp_path):
    for name in ("web_train_1.txt", "train/2.txt", "val.txt", "test-0.txt"):
        write(tmp_path / "train" / name, name.encode())
    assert tokens_of(tmp_path, tmp_path / "train") == byte_tokens(["train/2.txt\n", "web_train_1.txt\n"])
    (held,) = open_validation_sets(config_for(tmp_path, []), load_tokenizer("bytes"), str(tmp_path / "train"))
    assert all_tokens(held.samples) == byte_tokens(["val.txt\n"])


def test_a_subfolder_that_cannot_be_read_is_not_passed_over(tmp_path, monkeypatch):
    def scandir(path, scandir=os.scandir):
        if str(path).endswith("private"):
            raise PermissionError(13, "Permission denied", path)
        return scandir(path)

    for name in ("a.txt", "private/b.txt"):
        write(tmp_path / "data" / name, b"text")
    monkeypatch.setattr(os, "scandir", scandir)  # Permissions would not stop root.
    with pytest.raises(ConfigError, match="cannot read .*private: Permission denied"):
        tokens_of(tmp_path, tmp_path / "data")


GOOD = jsonl(["good"])
BROKEN = {
    "json": ("a.jsonl", GOOD + b'\n{"text": "cut\n' + GOOD, "line 3: broken JSON", 2),
    "field": ("a.jsonl", GOOD + b'{"body": "x", "id": 1}\n', "line 2: no field 'text'; its fields are 'body', 'id'", 1),
    "null": ("a.jsonl", b'{"text": null}\n' + GOOD, "line 1: the field 'text' holds null", 1),
    "array": ("a.json", GOOD + b'["good"]\n', "line 2: not an object", 1),
    "nesting": ("a.jsonl", GOOD + b"[" * 10**5 + b"\n", "line 2: broken JSON", 1),
    "surrogate": ("a.jsonl", GOOD + b'{"text": "\\ud800"}\n', "line 2: the text has half", 1),
    "latin-1": ("a.jsonl", GOOD + b'{"text": "caf\xe9"}\n' + GOOD, "line 2: not valid UTF-8", 2),
    "gzip": ("a.jsonl.gz", gzip.compress(GOOD * 3)[:-8], "line 4: the archive is truncated", 3),
    "parquet null": ("a.parquet", table_file("parquet", ["good", None]), "row 2: the column 'text' holds null", 1),
}


@pytest.mark.parametrize("case", BROKEN)
def test_a_broken_record_names_its_file_and_line_or_is_counted_and_skipped(tmp_path, capsys, case):
    name, data, message, good = BROKEN[case]
    path, skip = write(tmp_path / name, data), {"data.on_error": "skip", "training.seq_len": 1}
    for _ in ("from the file", "from what a skipping run has cached"):
        with pytest.raises(ConfigError, match=f'{name}, {message}.*on_error = "skip"'):
            tokens_of(tmp_path, path)
        assert tokens_of(tmp_path, path, skip) == byte_tokens(["good"] * good)
    loader_for(config_for(tmp_path, path, skip))
    assert f"skipped 1 broken record\n  {path}, {message}" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.txt", b"fine\n" * 9000 + b"caf\xe9\n", "line 9001: not valid UTF-8"),
        ("a.txt.gz", gzip.compress(b"fine\n" * 9)[:15], "line 1: the archive is truncated"),
        ("a.jsonl.zst", zstd(GOOD * 9)[:-3], r"line \d+: the archive is truncated"),
        ("a.parquet", table_file("parquet")[:-9], "row 1: truncated"),
        ("a.arrow", table_file("new_stream")[:-30], "row 3: truncated"),
        ("a.parquet", table_file("parquet", [[1], [2]]), "holds list"),
        ("a.txt", b"fine\nbinary\0\n", "line 2: a NUL character"),
        ("a.json", b'[\n {"text": "a"},\n {"text": a}\n]', "line 3: broken JSON.*the rest of the array"),
        ("a.json", b'[\n {"text": "a"},\n', "line 3: the JSON array is cut short"),
        ("a.json", b'[{"text": "caf\xe9"}]', "line 1: not valid UTF-8"),
        ("a.csv", b'id,text\n1,"open\n2,b\n', "line 2: broken CSV"),
        ("a.csv", b'id,text\n1,"Hi," she said\n', "line 2: broken CSV"),
        ("a.csv", b'id,text\n1,"a\nb"\n2,one, two\n', "line 4: 3 cells under a header of 2"),
        ("a.csv", b"text,text\na,b\n", "two columns are called 'text'"),
        ("a.txt", b"PK\x03\x04....", "is a zip file"),
        ("a.parquet", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a.bin.gz", gzip.compress(b"\1\0\2\0"), "unpack it"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unreadable_file_says_why(tmp_path, name, data, message):
    with pytest.raises(ConfigError, match=f"{name}.*{message}"):
        tokens_of(tmp_path, write(tmp_path / name, data))


def test_skipping_drops_only_the_invalid_lines_of_a_text():
    found, faults = pieces(b"one\ncaf\xe9\ntwo\n", "a.txt", skip=True)
    assert [piece.text for piece in found] == ["one\ntwo\n"] and faults.count == 1


def test_a_record_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(readers, "MAX_RECORD_CHARACTERS", 100)
    found, faults = pieces(jsonl(["x" * 500, "good"]), "a.jsonl", skip=True)
    assert [piece.line for piece in found] == [2] and "line 1: longer than 100" in faults.examples[0]


def test_a_text_without_a_newline_is_prepared_in_bounded_memory(tmp_path, monkeypatch):
    monkeypatch.setattr("torchtitan_like.data.preparing.convert.usable_cores", lambda: 2)
    loader_for(config_for(tmp_path, write(tmp_path / "warm.txt", b"x" * 99)))
    config = config_for(tmp_path, write(tmp_path / "a.txt", b"word" * 2**23))
    tracemalloc.start()
    try:
        loader = loader_for(config)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert loader.corpus.opened[0].training.tokens == 2**25 + 2 and peak < 2**23


@given(st.text("ab \n\u00e9", max_size=200))
def test_pieces_join_up_to_the_document(text):
    text = f"a{text}b\n"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(readers, "PIECE_CHARACTERS", 16)
        for data, name in [(text.encode(), "a.txt"), (jsonl([text]), "a.jsonl")]:
            found, _ = pieces(data, name)
            assert "".join(piece.text for piece in found) == text
            assert [piece.first for piece in found] == [piece.last for piece in found][::-1]
            assert found[0].first and sum(piece.first for piece in found) == 1


SEEDS = {
    "a.jsonl": jsonl(TEXTS),
    "a.txt": PROSE.encode("utf-16"),
    "a.jsonl.gz": gzip.compress(jsonl(TEXTS), mtime=0),
    "a.txt.zst": zstd(PROSE.encode()),
    "a.json": json.dumps([{"text": text} for text in TEXTS], indent=1).encode(),
    "a.csv": csv_file(),
    "a.parquet": table_file("parquet"),
    "a.arrow": table_file("new_stream"),
}


@settings(max_examples=300)
@given(st.sampled_from(list(SEEDS)), st.floats(0, 1), st.binary(max_size=4), st.integers(0, 4), st.booleans())
def test_a_damaged_file_gives_text_or_a_clear_error(name, where, patch, removed, skip):
    data = SEEDS[name]
    place = int(where * len(data))
    try:
        found, _ = pieces(data[:place] + patch + data[place + removed :], name, skip)
    except ConfigError as error:
        assert name in str(error)
    else:
        assert all(piece.text.encode() for piece in found)
