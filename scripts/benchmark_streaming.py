"""Measures streamed sources against a stand-in for the hub on loopback, which throttles and drops connections.

    start    seconds until the first batch, for a few and for very many files, and for a local copy of the few
    steady   the share of time that steps wait for data, and the peak memory and disk, over more and more data
    speed    tokens for each second of CPU time, beside `datasets` streaming as torchtitan uses it
    sorted   the validation loss on a corpus that is sorted by topic, streamed and with the global shuffle

Each TEXT is a local source such as `python-stdlib` or a folder. `sorted` takes each for a topic.
"""

import argparse
import functools
import gzip
import hashlib
import itertools
import json
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, urlsplit

import psutil

PAGE = 1000
DROP_EVERY = 10
BYTES_PER_SECOND = 10**7
"""Of each connection."""
LATENCY_SECONDS = 0.02
DOCUMENT_CHARACTERS = 4000
BATCH = {"training.seq_len": 2048, "training.global_batch_size": 8, "training.local_batch_size": 8}
BATCH_TOKENS = 8 * 2048


@functools.cache
def listed(path: Path) -> dict[str, Any]:
    """A file's size, and git's name for it."""
    data = path.read_bytes()
    return {"size": len(data), "oid": hashlib.sha1(b"blob %d\0%s" % (len(data), data)).hexdigest()}


class Hub(BaseHTTPRequestHandler):
    """The repository `datasets/of/N` has N files, which repeat the contents of `folder`."""

    folder: Path
    downloads = itertools.count(1)

    def do_GET(self) -> None:
        time.sleep(LATENCY_SECONDS)
        url = urlsplit(self.path)
        count, *rest = url.path.partition("/of/")[2].split("/")
        contents = sorted(self.folder.iterdir())
        if rest[:1] == ["resolve"]:
            self.send_file(contents[int(rest[-1].partition(".")[0]) % len(contents)].read_bytes())
        elif rest[:1] == ["tree"]:
            first = int(parse_qs(url.query).get("first", ["0"])[0])
            entries = [
                {"type": "file", "path": f"{number:06}.jsonl.gz", **listed(contents[number % len(contents)])}
                for number in range(first, min(int(count), first + PAGE))
            ]
            link = f'<http://{self.headers["Host"]}{url.path}?first={first + PAGE}>; rel="next"'
            self.send(json.dumps(entries).encode(), {"Link": link} if first + PAGE < int(count) else {})
        else:
            self.send(json.dumps({"id": f"of/{count}", "sha": "0" * 40}).encode(), {})

    do_HEAD = do_GET

    def send_file(self, data: bytes) -> None:
        first, _, last = self.headers.get("Range", "bytes=0-").removeprefix("bytes=").partition("-")
        body = data[int(first) : int(last) + 1 if last else None]
        headers = {"Content-Range": f"bytes {first}-{int(first) + len(body) - 1}/{len(data)}"}
        is_dropped = self.command == "GET" and next(self.downloads) % DROP_EVERY == 0
        time.sleep(len(body) / BYTES_PER_SECOND if self.command == "GET" else 0)
        self.send(body, headers if "Range" in self.headers else {}, is_dropped)

    def send(self, body: bytes, headers: dict[str, str], is_dropped: bool = False) -> None:
        self.send_response(206 if "Content-Range" in headers else 200)
        for key, value in {**headers, "Content-Length": str(len(body))}.items():
            self.send_header(key, value)
        self.end_headers()
        with suppress(ConnectionError):
            self.wfile.write(b"" if self.command == "HEAD" else body[: len(body) // 2] if is_dropped else body)

    def log_message(self, *_: Any) -> None:
        pass


def serve(folder: Path) -> None:
    """It must come before the hub's client is imported, which reads its address once."""
    Hub.folder = folder
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    multiprocessing.get_context("fork").Process(target=server.serve_forever, daemon=True).start()
    os.environ |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HUB_OFFLINE": "0"}
    os.environ |= {"HF_HOME": str(folder.parent / "hf"), "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}
    os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"  # Or `datasets` would report to a server of its own.


def documents_of(path: str) -> Iterator[str]:
    from torchtitan_like.config.data import Source
    from torchtitan_like.data.listing.files import list_files
    from torchtitan_like.data.reading.readers import Reader
    from torchtitan_like.data.reading.unpacking import RecordFaults

    for file in list_files(Source(path=path)):
        with open(file.path, "rb") as opened:
            for piece in Reader(RecordFaults(file.path, skip=True)).pieces(opened, "text"):
                starts = range(0, len(piece.text), DOCUMENT_CHARACTERS)
                yield from (piece.text[start : start + DOCUMENT_CHARACTERS] for start in starts)


def write_file(path: Path, documents: Iterator[str], count: int) -> None:
    path.parent.mkdir(exist_ok=True)
    lines = "".join(json.dumps({"text": text}) + "\n" for text in itertools.islice(documents, count))
    path.write_bytes(gzip.compress(lines.encode(), 1) if path.suffix == ".gz" else lines.encode())


def config_of(options: argparse.Namespace, source: dict[str, Any], settings: dict[str, Any]) -> Any:
    """Each has a cache of its own."""
    from torchtitan_like.config import config_from_dict
    from torchtitan_like.config.overrides import set_key

    tables: dict[str, Any] = {}
    folder = tempfile.mkdtemp(dir=options.folder)
    own = {"data.sources": [source], "model.tokenizer": options.tokenizer, "training.device": "cpu"}
    for key, value in (own | {"job.dump_folder": f"{folder}/run", "data.cache_folder": folder} | settings).items():
        set_key(tables, key, value)
    return config_from_dict(tables)


def batches_of(config: Any) -> Iterator[Any]:
    from torchtitan_like.data import build_dataloader, build_tokenizer

    return iter(build_dataloader(dp_world_size=1, dp_rank=0, tokenizer=build_tokenizer(config), job_config=config))


def hub_source(files: int) -> dict[str, Any]:
    return {"path": f"hf://datasets/of/{files}/*.jsonl.gz"}


def start(options: argparse.Namespace) -> None:
    local = config_of(options, {"path": str(Hub.folder)}, BATCH)
    next(batches_of(local))
    remote = {f"{files:,} files": config_of(options, hub_source(files), BATCH) for files in (100, 100_000)}
    for name, config in ({"local, and prepared already": local} | remote).items():
        began, cpu = time.monotonic(), time.process_time()
        next(batches_of(config))
        print(f"{name}: {time.monotonic() - began:.1f} s, with {time.process_time() - cpu:.1f} s of CPU time")


def steady(options: argparse.Namespace) -> None:
    """A local source shows what waiting is not due to streaming."""
    settings = BATCH | {"data.num_workers": options.workers}
    _take_steps("local", config_of(options, {"path": str(Hub.folder)}, settings), options.rate, [options.steps])
    config = config_of(options, hub_source(10_000), settings | {"data.cache_max_gb": options.cache_gb})
    _take_steps("streamed", config, options.rate, [options.steps, 10 * options.steps])


def _take_steps(name: str, config: Any, rate: float, reported_steps: list[int]) -> None:
    process, step_seconds = psutil.Process(), BATCH_TOKENS / rate
    others, batches = process.children(), batches_of(config)
    next(batches)
    children = [child for child in process.children() if child not in others]
    waited, memory, disk = 0.0, 0, 0
    for step in range(1, reported_steps[-1] + 1):
        began = time.monotonic()
        next(batches)
        waited += (fetched := time.monotonic()) - began
        if step % 10 == 0:
            with suppress(OSError):  # A file may be evicted meanwhile.
                disk = max(disk, sum(each.stat().st_size for each in Path(config.data.cache_folder).glob("*/*/*")))
            memory = max(memory, process.memory_info().rss + sum(each.memory_full_info().uss for each in children))
        time.sleep(max(0, fetched + step_seconds - time.monotonic()))
        if step in reported_steps:
            share = waited / (waited + step * step_seconds)
            peaks = f"{memory / 2**20:.0f} MiB of memory, {disk / 1e6:.0f} MB of disk"
            print(f"{name}, {step * BATCH_TOKENS:,} tokens: waited {share:.2%}; {peaks}")


def speed(options: argparse.Namespace) -> None:
    import datasets

    from torchtitan_like.data import load_tokenizer
    from torchtitan_like.data.corpus import Corpus

    tokenizer, seq_len, cpu = load_tokenizer(options.tokenizer), BATCH["training.seq_len"], time.process_time()
    corpus = Corpus(config_of(options, hub_source(options.files), BATCH), tokenizer)
    corpus.announce()
    samples = int(0.99 * corpus.opened[0].tokens / seq_len)
    tokens = sum(len(corpus.sample(index).tokens) - 1 for index in range(samples))
    print(f"ours: {tokens / (time.process_time() - cpu):,.0f} tokens for each second of CPU time")

    cpu, tokens, buffer = time.process_time(), 0, list[int]()
    files = [f"hf://datasets/of/{options.files}/{number:06}.jsonl.gz" for number in range(options.files)]
    for record in datasets.load_dataset("json", data_files=files, split="train", streaming=True):
        buffer += tokenizer.encode(record["text"], add_bos=True, add_eos=True)
        while len(buffer) > seq_len:
            tokens, buffer = tokens + seq_len, buffer[seq_len + 1 :]
    print(f"datasets: {tokens / (time.process_time() - cpu):,.0f} tokens for each second of CPU time")


def sorted_topics(options: argparse.Namespace) -> None:
    from torchtitan_like import Trainer
    from torchtitan_like.metrics import read_records

    for topic, path in enumerate(options.texts):
        documents = documents_of(path)
        for number in range(options.files // len(options.texts)):
            write_file(options.folder / "sorted" / f"{topic}-{number:03}.jsonl", documents, options.documents)
            write_file(options.folder / "held" / f"{topic}-{number:03}.jsonl", documents, 1)
    settings: dict[str, Any] = {"model.args": {"dim": 32, "n_layers": 1, "n_heads": 2, "n_kv_heads": 2}}
    settings |= {"training.seq_len": 64, "training.local_batch_size": 16, "training.steps": options.steps}
    settings |= {"optimizer.lr": 1e-2, "lr_scheduler.warmup_steps": 20, "checkpoint.enable": False}
    settings |= {"validation": {"enable": True, "dataset_path": str(options.folder / "held"), "freq": 10**6}}
    for name, stream, window in (("global shuffle", False, 16), ("streamed", True, 16), ("a file at a time", True, 1)):
        losses = []
        for seed in range(options.seeds):
            source = {"path": str(options.folder / "sorted"), "stream": stream}
            config = config_of(options, source, settings | {"training.seed": seed, "data.stream_window": window})
            Trainer(config).train()
            losses += [each["val_loss"] for each in read_records(config.job.dump_folder) if "val_loss" in each]
        print(f"{name}: val_loss {statistics.fmean(losses):.3f} ({', '.join(f'{loss:.3f}' for loss in losses)})")


def main() -> None:
    commands = {"start": start, "steady": steady, "speed": speed, "sorted": sorted_topics}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", choices=commands)
    parser.add_argument("texts", nargs="+", metavar="TEXT")
    parser.add_argument("--tokenizer", default="bytes", help="bytes, or a local tokenizer")
    parser.add_argument("--documents", type=int, default=250, help="in each file, of 4,000 characters each")
    parser.add_argument("--files", type=int, default=16, help="how many different ones")
    parser.add_argument("--steps", type=int, default=300, help="of `sorted`; `steady` takes ten times as many")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--rate", type=float, default=400_000, help="the tokens that `steady` takes in a second")
    parser.add_argument("--workers", type=int, default=0, help="`data.num_workers` in `steady`")
    parser.add_argument("--cache-gb", type=float, default=0.05)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        options.folder = Path(folder)
        if options.command != "sorted":
            serve(options.folder / "files")
            documents = itertools.chain.from_iterable(map(documents_of, itertools.cycle(options.texts)))
            for number in range(options.files):
                write_file(Hub.folder / f"{number}.jsonl.gz", documents, options.documents)
        commands[options.command](options)


if __name__ == "__main__":
    main()
