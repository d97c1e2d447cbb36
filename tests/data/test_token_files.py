import gzip
import io
import os
import struct
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.data.corpora import EOS, batches_of, byte_tokens, config_for, loader_for, tokens_of, write
from torchtitan_like.data.preparing import blocks, in_place, scan
from torchtitan_like.data.preparing.store import Shard
from torchtitan_like.data.reading.token_files import read_layout
from torchtitan_like.errors import ConfigError

TEXTS = ["first", "the second one", "3", "and the last of them"]
TOKENS = byte_tokens(TEXTS)


def bare(tokens=TOKENS, dtype="<u2"):
    return np.array(tokens, dtype).tobytes()


def llmc(magic=20240520, version=1, dtype="<u2"):
    return struct.pack("<3i", magic, version, len(TOKENS)).ljust(1024, b"\0") + bare(dtype=dtype)


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def megatron_index(lengths, documents, code=8, itemsize=2):
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(lengths), len(documents))
    pointers = (np.cumsum(lengths) - lengths) * itemsize
    return header + bare(lengths, "<i4") + bare(pointers, "<i8") + bare(documents, "<i8")


INDEX = megatron_index([6, 4, 11, 2, 21], [0, 1, 3, 4, 5])
FILES = {
    "nanogpt": {"a.bin": bare()},
    "llm.c gpt-2": {"a.bin": llmc()},
    "llm.c llama 3": {"a.bin": llmc(20240801, 7, "<u4")},
    "npy": {"a.npy": npy(np.array(TOKENS, np.int64))},
    "npy of rows": {"a.NPY": npy(np.array(TOKENS, ">u2").reshape(4, -1))},
    "megatron": {"a.bin": bare(), "a.idx": INDEX},
    "megatron int32": {"a.bin": bare(dtype="<i4"), "a.idx": megatron_index([6, 15, 2, 21], range(5), 4, 4)},
}
ENDS = [6, 21, 23, 44]
ROWS = gzip.compress(b"0,6,id,source,1\n6,21,id,source,2\n21,23,id,source,3\n23,44,id,source,4\n")
INDEXED = {
    "datatrove": {"a.ds": bare(), "a.ds.index": bare(ENDS, "<u8"), "a.ds.metadata": b"bytes|2\n44\n44 T"},
    "datatrove uint32": {"a.ds": bare(dtype="<u4"), "a.ds.index": bare(ENDS, "<u8")},
    "olmo": {"part-00.npy": bare(dtype="<u4"), "part-00.csv.gz": ROWS},
}


def write_all(folder, files):
    return [write(folder / "data" / name, data) for name, data in files.items()][0]  # noqa: RUF015


@pytest.mark.parametrize("kind", FILES | INDEXED)
def test_ready_made_tokens_are_read_in_place_with_their_documents(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(in_place, "SCAN_TOKENS", 7)
    monkeypatch.setattr(blocks, "BLOCK", 3)
    path = write_all(tmp_path, (FILES | INDEXED)[kind])
    assert tokens_of(tmp_path, path) == tokens_of(tmp_path, path.parent) == TOKENS
    assert not list(tmp_path.glob("cache/tokens/*/tokens"))
    settings = {"data.document_masking": True, "training.seq_len": len(TOKENS) - 1}
    (batch,) = batches_of(config_for(tmp_path, path, settings), 1)
    assert batch["document_ids"][0] == [TOKENS[:place].count(EOS) for place in range(len(TOKENS) - 1)]


def test_the_scan_on_several_cores_gives_the_checksums_of_whole_files_and_documents(tmp_path, monkeypatch):
    fromfile, parent = np.fromfile, os.getpid()

    def scan_elsewhere(*arguments, **options):
        assert os.getpid() != parent or not arguments[2]
        return fromfile(*arguments, **options)

    for module, name, value in [
        (in_place, "SCAN_TOKENS", 1),
        (scan, "WORTH_A_POOL", 1),
        (np, "fromfile", scan_elsewhere),
    ]:
        monkeypatch.setattr(module, name, value)
    monkeypatch.setattr(scan, "usable_cores", lambda: 2)
    documents = [byte_tokens([letter * size]) for letter, size in zip("abcde", (2047, 5000, 1, 700, 3000), strict=True)]
    data = b"".join(map(bare, documents))
    loader_for(config_for(tmp_path, write(tmp_path / "a.bin", data)))
    shard = Shard.open(next(tmp_path.glob("cache/tokens/*")))
    assert shard.column("hashes").tolist() == [zlib.crc32(bare(document)) for document in documents]
    assert shard.parts[0].checksum == zlib.crc32(data) == zlib.crc32(shard.column("tokens"))


@pytest.mark.parametrize("source", [{}, {"eos_id": 128000}])
def test_llmcs_llama_3_documents_start_at_their_bos(tmp_path, source):
    tokens = [128000, 1, 2, 128000, 3, 128000, 4, 5, 6]
    data = struct.pack("<3i", 20240801, 7, len(tokens)).ljust(1024, b"\0") + bare(tokens, "<u4")
    settings = {"data.document_masking": True, "model.args.vocab_size": 128256, "training.seq_len": 8}
    (batch,) = batches_of(config_for(tmp_path, [{"path": write(tmp_path / "a.bin", data), **source}], settings), 1)
    assert batch["positions"][0] == [0, 1, 2, 0, 1, 0, 1, 2]


@pytest.mark.parametrize("names", [("a.ds", "a.ds.loss"), ("token_ids_part_0.npy", "labels_mask_part_0.npy")])
def test_a_mask_beside_the_tokens_says_which_are_trained(tmp_path, names):
    path = write_all(tmp_path, dict(zip(names, (bare(range(17)), bytes([1, 0] * 8 + [1])), strict=True)))
    (batch,) = batches_of(config_for(tmp_path, [{"path": path.parent, "format": "uint16"}]), 1)
    assert batch["labels"][0] == [-100 if id % 2 else id for id in range(1, 17)]


@pytest.mark.parametrize("name", ["a", "a.idx", "a.*"])
def test_a_megatron_pair_may_be_named_any_way_and_needs_no_tokenizer(tmp_path, name):
    write_all(tmp_path, {"a.bin": bare(range(44)), "a.idx": INDEX})
    config = config_for(tmp_path, tmp_path / "data" / name, {"data.document_masking": True, "data.shuffle": False})
    (batch,) = batches_of(config, 1, tokenizer=None)
    assert batch["input"][0] == list(range(16)) and batch["positions"][0] == [*range(6), *range(10)]


def test_tokens_of_another_tokenizer_need_an_eos_id_only_for_masking(tmp_path):
    path = write(tmp_path / "a.bin", bare([70000, 5, 69999, 7] * 9, "<u4"))
    source, wide = {"path": path, "format": "uint32"}, {"model.args.vocab_size": 70001}
    assert tokens_of(tmp_path, overrides=wide, **source)[:4] == [70000, 5, 69999, 7]
    masked = wide | {"data.document_masking": True, "data.shuffle": False}
    with pytest.raises(ConfigError, match="give the source eos_id"):
        loader_for(config_for(tmp_path, [source], masked))
    (batch,) = batches_of(config_for(tmp_path, [source | {"eos_id": 7}], masked), 1)
    assert batch["positions"][0] == [0, 1, 2, 3] * 4


def test_masking_says_when_it_finds_no_documents(tmp_path, capsys):
    for tokens, said in [(TOKENS, False), (range(44), True)]:
        loader_for(config_for(tmp_path, write(tmp_path / "a.bin", bare(tokens)), {"data.document_masking": True}))
        assert ("no id 256 divides its files" in capsys.readouterr().err) == said


@pytest.mark.parametrize(
    ("files", "overrides", "message"),
    [
        ({"a.bin": bare([*TOKENS, 257])}, {}, "a.bin holds the token id 257, past the vocabulary of 257"),
        ({"a.bin": bare([*TOKENS, 300])}, {"model.args.vocab_size": 300}, "past the vocabulary of 300"),
        ({"a.bin": bare()}, {"model.args.vocab_size": 128256}, 'set format = "uint16" or "uint32"'),
        ({"a.bin": bare(dtype="<u4")}, {}, 'every second id would be 0; set format = "uint16" or "uint32"'),
        ({"a.bin": bare()[:-1]}, {}, "truncated"),
        ({"a.bin": b""}, {}, "has 0 tokens"),
        ({"a.bin": llmc()[:-2]}, {}, "truncated"),
        ({"a.bin": llmc(version=3)}, {}, "version 3"),
        ({"a.bin": llmc()}, {"data.sources.0.format": "uint32"}, "says that it holds uint16"),
        ({"a.bin": bare()[:-2], "a.idx": INDEX}, {}, "a.bin is truncated"),
        ({"a.bin": bare(), "a.idx": INDEX[:-1]}, {}, "a.idx is truncated"),
        ({"a.npy": npy(np.array([1, -100]))}, {}, "never negative"),
        ({"a.npy": npy(np.array([1.0]))}, {}, "holds float64"),
        ({"a.npy": npy(np.array([{}]))}, {}, "holds object"),
        ({"a.npy": bare()}, {}, "no .npy header"),
        ({"a.ds": bare()[:-2], "a.ds.index": bare(ENDS, "<u8")}, {}, "a.ds does not fit .*a.ds.index"),
        ({"a.npy": bare(), "a.csv.gz": ROWS[:-9]}, {}, "a.npy does not fit .*a.csv.gz"),
        ({"a.ds": bare(), "a.ds.loss": b"\1"}, {}, "a.ds.loss does not have one byte for each"),
        ({"a.bin": llmc(20240522)}, {}, "multiple-choice file"),
    ],
)
def test_unusable_token_files_are_refused_at_the_start(tmp_path, files, overrides, message):
    with pytest.raises(ConfigError, match=message):
        tokens_of(tmp_path, write_all(tmp_path, files), overrides)


def test_text_is_refused_when_the_spec_has_no_tokenizer(tmp_path):
    with pytest.raises(ConfigError, match="has no tokenizer"):
        loader_for(config_for(tmp_path, write(tmp_path / "a.txt", b"text")), tokenizer=None)


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("headers")


patches = st.binary(max_size=8) | st.sampled_from([b"\xff" * 8, b"\xff\xff\xff\x7f", b"-1", b"((", b"'", b"9" * 30])


@settings(max_examples=600)
@given(st.sampled_from(list(FILES)), st.integers(0, 140), patches, st.sampled_from([0, None, 999]))
def test_any_header_gives_a_layout_inside_the_file_or_a_clear_error(scratch, kind, place, patch, removed):
    *others, (name, data) = FILES[kind].items()
    damaged = data[:place] + patch + data[place + (len(patch) if removed is None else removed) :]
    path = write_all(scratch, dict([*others, (name, damaged)]))
    index = str(path.with_suffix(".idx")) if others else None
    try:
        layout = read_layout(str(path), index, "auto", 257, path.name)
    except ConfigError as error:
        assert str(error).startswith("a.")
    else:
        assert len(np.fromfile(path, layout.dtype, offset=layout.offset)) == layout.count
        assert layout.ends is None or all(0 < end <= layout.count for end in layout.ends)
