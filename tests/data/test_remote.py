"""Remote sources, against a stand-in for the Hugging Face hub on this machine."""

import gzip
import hashlib
import json
import socket
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

from tests.data.corpora import byte_tokens, config_for, jsonl, loader_for, tokens_of, write
from tests.data.test_token_files import INDEX, TOKENS, bare
from tests.tiny import logged, tiny_config
from torchtitan_like import Trainer
from torchtitan_like.data import load_tokenizer
from torchtitan_like.data.listing import once
from torchtitan_like.data.listing.urls import Remote
from torchtitan_like.errors import ConfigError, RunError
from torchtitan_like.hub.files import ModelFiles
from torchtitan_like.runtime.busy_hub import cached_or_fetched
from torchtitan_like.runtime.store import Location
from torchtitan_like.snapshot.store import SnapshotFolder

REPOSITORY = "datasets/allenai/c4"


def blob_id(name, data):
    """Git's name for a file. In the place of a compressed one, the hub's repositories hold a pointer."""
    if name.endswith(".gz"):
        fields = hashlib.sha256(data).hexdigest().encode(), len(data)
        data = b"version https://git-lfs.github.com/spec/v1\noid sha256:%s\nsize %d\n" % fields
    return hashlib.sha1(b"blob %d\0%s" % (len(data), data)).hexdigest()


class Hub(BaseHTTPRequestHandler):
    """The hub's routes for a repository, its tree and its files."""

    def do_GET(self):
        path, served = unquote(urlsplit(self.path).path), self.server.files
        name = path.removeprefix(f"/{REPOSITORY}/resolve/main/")
        self.server.asked.append(path)
        if self.server.refusals:
            status = self.server.refusals.pop()
            self.send(b"", status, {"RateLimit": '"api";r=0;t=200'} if status == 429 else {})
        elif name in served:
            self.send_file(name)
        elif path.startswith(f"/api/{REPOSITORY}/tree/main"):
            folder = path.partition("/tree/main")[2].strip("/")
            deep = "recursive=true" in self.path.lower()
            inside = [e for e in self.entries() if e["path"].startswith(f"{folder}/".lstrip("/"))]
            listed = [e for e in inside if deep or e["path"].rpartition("/")[0] == folder]
            self.send_json(listed) if listed else self.send_json({}, 404, "EntryNotFound")
        elif path in (f"/api/{REPOSITORY}", f"/api/{REPOSITORY}/revision/main"):
            self.send_json({"id": "allenai/c4", "sha": "0" * 40})
        else:
            self.send_json({}, 404, "RepoNotFound")

    do_HEAD = do_GET

    def do_POST(self):
        asked = unquote(self.rfile.read(int(self.headers["Content-Length"])).decode())
        self.send_json([entry for entry in self.entries() if f"paths={entry['path']}&" in asked + "&"])

    def entries(self):
        served = self.server.files
        folders = {name.rpartition("/")[0] for name in served} - {""}
        return [{"type": "directory", "path": folder, "oid": "0"} for folder in folders] + [
            {"type": "file", "path": name, "size": len(data), "oid": blob_id(name, data)}
            for name, data in served.items()
        ]

    def send_json(self, value, status=200, code=""):
        self.send(json.dumps(value).encode(), status, {"X-Error-Code": code})

    def send_file(self, name):
        data = self.server.files[name]
        start = int(self.headers.get("Range", "bytes=0-").removeprefix("bytes=").partition("-")[0])
        dropped = self.command == "GET" and self.server.drops > 0
        self.server.drops -= dropped
        self.server.downloads += [name] * (self.command == "GET" and not dropped)
        self.send(data[start:], 206 if start else 200, {"ETag": hashlib.sha1(data).hexdigest()}, dropped)

    def send(self, body, status, headers, dropped=False):
        self.send_response(status)
        for key, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[: len(body) // 2] if dropped else body)

    def log_message(self, *_):
        pass


def shard_text(number):
    return [f"shard {number}, document {place:02}" for place in range(10)]  # 210 tokens in all.


def loopback_only(host, *arguments, resolve=socket.getaddrinfo, **options):
    if host != "127.0.0.1":
        pytest.fail(f"a request was about to go to {host}, not to the stand-in")
    return resolve(host, *arguments, **options)


@pytest.fixture
def hub(monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.url, server.drops, server.downloads = f"http://127.0.0.1:{server.server_port}", 0, []
    server.asked = []
    server.refusals = []  # The statuses of the next replies, which are empty.
    server.files = {f"en/c4-train.{n:05}-of-00008.json.gz": gzip.compress(jsonl(shard_text(n))) for n in range(8)}
    server.files |= {"en/c4-validation.00000-of-00001.json.gz": gzip.compress(jsonl(shard_text(9))), "README.md": b"#"}
    # What HF_ENDPOINT would set, had it been set before the library was imported.
    monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", server.url)
    template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(socket, "getaddrinfo", loopback_only)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setenv("TORCHTITAN_LIKE_RETRY_SECONDS", "1")
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    yield server
    server.shutdown()
    server.server_close()


def test_a_hub_repository_gives_the_tokens_of_its_train_split_and_is_downloaded_once(hub, tmp_path):
    expected = byte_tokens(text for number in range(8) for text in shard_text(number))
    for _ in range(2):
        assert tokens_of(tmp_path, f"hf://{REPOSITORY}", max_tokens=10**6) == expected
    assert len(hub.downloads) == 8 and not list(tmp_path.glob("cache/tokens/*/download"))


def test_downloads_ask_the_api_nothing_and_its_rate_limit_is_waited_for(hub, tmp_path, monkeypatch):
    pauses, hub.refusals = [], [429] * 2  # The client may spend one on a request of its own.
    monkeypatch.setattr("tenacity.nap.time", SimpleNamespace(sleep=pauses.append))
    tokens_of(tmp_path, f"hf://{REPOSITORY}", max_tokens=10**6)
    first = next(number for number, path in enumerate(hub.asked) if "/resolve/main/en" in path)
    assert len(hub.asked[first:]) == 8 and {round(pause) for pause in pauses} == {200}


def test_of_the_ranks_that_load_a_task_only_the_first_goes_online(monkeypatch):
    from huggingface_hub import constants

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    fetches = []

    def load():
        if not constants.HF_HUB_OFFLINE:
            fetches.append("questions")
        return fetches[0]

    assert [cached_or_fetched(load) for _ in range(3)] == ["questions"] * 3 and len(fetches) == 1


def test_c4_is_streamed_and_validated_on_its_own_split(hub, tmp_path, capsys):
    settings = {"training.dataset_path": None, "training.dataset": "c4", "data.cache_folder": str(tmp_path / "cache")}
    Trainer(
        config := tiny_config(tmp_path, settings | {"validation.enable": True, "validation.dataset": "c4_validation"})
    ).train()
    assert logged(config, "val_loss/c4_validation") and "c4 is streamed" in capsys.readouterr().err


@pytest.mark.parametrize("scheme", ["hf", "http"])
def test_a_dropped_download_is_retried_and_an_edited_file_fetched_again(hub, tmp_path, scheme):
    url = f"hf://{REPOSITORY}/a b.jsonl" if scheme == "hf" else f"{hub.url}/{REPOSITORY}/resolve/main/a%20b.jsonl"
    for texts in (["before"], ["edited"]):
        hub.files["a b.jsonl"], hub.drops = jsonl(texts), 1
        assert tokens_of(tmp_path, url) == byte_tokens(texts) and not hub.drops


def test_a_failing_server_is_asked_again_and_a_refusal_is_not_called_a_missing_file(hub, tmp_path):
    hub.files["a.jsonl"], web = jsonl(["text"]), f"{hub.url}/{REPOSITORY}/resolve/main"
    for url, hub.refusals in ((f"{web}/a.jsonl", [503] * 3), (f"hf://{REPOSITORY}/a*.jsonl", [200] * 2)):
        assert tokens_of(tmp_path, url) == byte_tokens(["text"]) and not hub.refusals
    with pytest.raises(ConfigError, match="matches no file"):
        tokens_of(tmp_path, f"{web}/b.jsonl")
    hub.refusals = [403] * 9
    with pytest.raises(ConfigError, match="403.*your access"):
        tokens_of(tmp_path, f"{web}/a.jsonl")


def test_a_cached_tokenizer_whose_settings_cannot_be_fetched_says_so(hub, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    cached, commit = tmp_path / "models--me--mine", "0" * 40
    load_tokenizer("bytes").save(cached / "snapshots" / commit)
    (cached / "snapshots" / commit / "tokenizer_config.json").unlink()
    write(cached / "refs" / "main", commit.encode())
    write(cached / ".no_exist" / commit / "chat_template.jinja", b"")
    assert load_tokenizer("me/mine").vocab_size == 257
    err = capsys.readouterr().err
    assert "could not be asked for tokenizer_config.json" in err and "chat_template" not in err


def test_a_download_that_keeps_dropping_stops_the_run_even_when_errors_are_skipped(hub, tmp_path):
    hub.files["a.jsonl"], hub.drops = jsonl(["text"]), 99
    with pytest.raises(RunError, match="a.jsonl failed: "):
        tokens_of(tmp_path, f"{hub.url}/{REPOSITORY}/resolve/main/a.jsonl", {"data.on_error": "skip"})


def test_a_prepared_source_needs_no_server_and_a_launch_asks_once(hub, tmp_path, monkeypatch, capsys):
    url, expected = f"hf://{REPOSITORY}/en/c4-validation*", byte_tokens(shard_text(9))
    assert tokens_of(tmp_path, url) == expected
    with monkeypatch.context() as patch:
        patch.setenv("WORLD_SIZE", "1024")  # Another rank, which began before that listing.
        hub.refusals = [500]
        assert tokens_of(tmp_path, url) == expected and hub.refusals
    hub.refusals = [418] * 99
    assert tokens_of(tmp_path, url) == expected and len(hub.refusals) < 99
    assert f"Going on with the files of {url} as of" in capsys.readouterr().err


def test_a_server_that_never_answers_is_not_waited_for_again(tmp_path, monkeypatch):
    monkeypatch.setattr(once, "PATIENCE_SECONDS", 0.01)
    assert once.once_per_launch(tmp_path, "it", "key", lambda retry: "then") == "then"
    silence = threading.Event()
    assert once.once_per_launch(tmp_path, "it", "key", lambda retry: silence.wait(60)) == "then"
    silence.set()


def test_an_outage_of_the_hub_is_not_a_missing_file(hub, tmp_path, monkeypatch):
    def download(repository, name):
        if name in down:
            raise LocalEntryNotFoundError("503")
        if not (tmp_path / name).exists():
            raise EntryNotFoundError(name)
        return tmp_path / name

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    load_tokenizer("bytes").save(tmp_path)
    down = ["tokenizer_config.json", "generation_config.json"]
    for ask in (lambda: load_tokenizer("me/mine"), lambda: ModelFiles("me/mine").find("generation_config.json")):
        with pytest.raises(ConfigError, match="could not be asked for .*_config.json: 503"):
            ask()
    down = []
    assert load_tokenizer("me/mine").vocab_size == 257 and ModelFiles("me/mine").find("tokenizer.model") is None
    down = ["tokenizer.json", "tokenizer.model"]  # What one launch has learnt serves the next.
    assert load_tokenizer("me/mine").vocab_size == 257 and ModelFiles("me/mine").find("tokenizer.model") is None


class Hosted(MemoryFileSystem):
    """Like FTP's or Azure's, its paths lack the host. It walks its tree as fsspec does, passing over errors."""

    protocol, down, cachable = "hosted", (), False
    find = fsspec.AbstractFileSystem.find

    def __init__(self, host, **options):
        assert host == "me@host:21"
        super().__init__()

    @classmethod
    def _strip_protocol(cls, path):
        return urlsplit(path).path.rstrip("/")

    @staticmethod
    def _get_kwargs_from_urls(url):
        return {"host": urlsplit(url).netloc}

    def ls(self, path, **options):
        if path in self.down:
            raise ConnectionError("reset")
        return super().ls(path, **options)


@pytest.mark.parametrize("ending", ["", "/", "/**/*.jsonl", "/in/a.jsonl"])
def test_a_url_keeps_its_host_and_a_failed_subfolder_is_not_passed_over(tmp_path, monkeypatch, ending):
    fsspec.register_implementation("hosted", Hosted, clobber=True)
    fsspec.filesystem("memory").pipe({f"/{tmp_path.name}/in/a.jsonl": jsonl(["text"])})
    url = f"hosted://me@host:21/{tmp_path.name}{ending}"
    if not ending.endswith("a.jsonl"):
        with monkeypatch.context() as patch, pytest.raises(RunError, match="reset"):
            patch.setattr(Hosted, "down", [f"/{tmp_path.name}/in"])
            tokens_of(tmp_path, url)
    assert tokens_of(tmp_path, url) == byte_tokens(["text"])


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("hosted://me@host:21/runs/", "hosted://host:21/runs/a"),
        ("hosted://me@host:21", "hosted://host:21/a"),
        ("memory://runs/runs", "memory:///runs/runs/a"),
    ],
)
def test_checkpoints_and_snapshots_are_named_with_their_host(url, shown):
    fsspec.register_implementation("hosted", Hosted, clobber=True)
    assert str((Location.at(url) / "a" / "b").parent) == str(SnapshotFolder(url, "a")) == shown


def test_a_url_may_name_the_root_of_its_host():
    remote = object.__new__(Remote)
    for url in ("ftp://host:21", "ftp://host:21/"):
        remote.url, remote.path, remote._root = url, "/", "/"
        assert remote.url_of("/a.txt") == "ftp://host:21/a.txt"


@pytest.mark.parametrize("inside", ["", "**", "in", "in/*.jsonl", "in/a.jsonl"])
def test_a_url_keeps_its_archive(tmp_path, inside):
    for text in ("before", "edited"):
        with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
            archive.writestr("in/a.jsonl", jsonl([text]))
        assert tokens_of(tmp_path, f"zip://{inside}::file://{tmp_path}/a.zip") == byte_tokens([text])


@pytest.mark.parametrize("url", ["hf://datasets/nobody/nothing", f"hf://{REPOSITORY}/de/*.gz", "nosuch://bucket/a"])
def test_a_url_without_files_is_refused(hub, tmp_path, url):
    with pytest.raises(ConfigError, match="matches no file|cannot open"):
        loader_for(config_for(tmp_path, url))


def test_token_files_come_from_any_fsspec_file_system(tmp_path):
    folder = f"memory://{tmp_path.name}"
    fsspec.filesystem("memory").pipe({f"{folder}/a.bin": bare(), f"{folder}/a.idx": INDEX})
    assert (
        tokens_of(tmp_path, f"{folder}/a.bin")
        == tokens_of(tmp_path, folder)
        == TOKENS
        == tokens_of(tmp_path, f"{folder}/a")
    )
    assert {path.read_bytes() for path in tmp_path.glob("cache/tokens/*/index")} == {INDEX}
