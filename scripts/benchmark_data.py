"""Measures preparing against the tokenizer library alone, its memory, the scan of tokens and the loader's speed.

python scripts/benchmark_data.py [speed] [memory] [scan] [loader] [--tokenizer NAME]
"""

import argparse
import functools
import itertools
import json
import multiprocessing
import resource
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from torchtitan_like.config import config_from_dict
from torchtitan_like.config.data import Source
from torchtitan_like.data import build_dataloader, load_tokenizer
from torchtitan_like.data.encoding.ranks import TiktokenTokenizer
from torchtitan_like.data.encoding.tokenizer import HuggingFaceTokenizer
from torchtitan_like.data.listing.files import STDLIB, list_files
from torchtitan_like.runtime.cores import usable_cores

DOCUMENT_CHARACTERS = 4000  # About a web page.


def documents(megabytes: float) -> list[str]:
    text = "".join(Path(file.path).read_text() for file in list_files(Source(path=STDLIB)))
    pages = [text[start : start + DOCUMENT_CHARACTERS] for start in range(0, len(text), DOCUMENT_CHARACTERS)]
    return list(itertools.islice(itertools.cycle(pages), int(megabytes * 1e6 / DOCUMENT_CHARACTERS)))


def write_jsonl(path: Path, texts: list[str]) -> Path:
    with path.open("w") as file:
        file.writelines(json.dumps({"text": text}) + "\n" for text in texts)
    return path


def open_loader(folder: Path, sources: list[dict[str, Any]], tokenizer: Any, seq_len: int = 2048, **data: Any) -> Any:
    training = {"seq_len": seq_len, "global_batch_size": 8, "device": "cpu"}
    data = {"sources": sources, "cache_folder": str(folder / "cache"), **data}
    config = config_from_dict({"job": {"dump_folder": str(folder)}, "training": training, "data": data})
    return build_dataloader(dp_world_size=1, dp_rank=0, tokenizer=tokenizer, job_config=config)


def seconds(work: Callable[..., Any], *arguments: Any, clock: Callable[[], float] = time.perf_counter) -> float:
    start = clock()
    work(*arguments)
    return clock() - start


def library_alone(tokenizer: Any, texts: list[str]) -> None:
    """The library's fastest batch call on text that is already in memory, with the result thrown away."""
    for start in range(0, len(texts), 1000):
        if isinstance(tokenizer, HuggingFaceTokenizer):
            tokenizer.backend.encode_batch_fast(texts[start : start + 1000], add_special_tokens=False)
        else:
            tokenizer.backend.encode_ordinary_batch(texts[start : start + 1000], num_threads=usable_cores())


def speed(folder: Path, options: argparse.Namespace) -> None:
    tokenizer, texts = load_tokenizer(options.tokenizer), documents(options.megabytes)
    if not isinstance(tokenizer, HuggingFaceTokenizer | TiktokenTokenizer):
        sys.exit("`speed` compares with a library; give a --tokenizer other than bytes")
    sources = [{"path": str(write_jsonl(folder / "speed.jsonl", texts))}]
    library_alone(tokenizer, texts[:200])
    ours, theirs = [], []
    for _ in range(options.rounds):  # Interleaved, so that both meet the same machine.
        shutil.rmtree(folder / "cache", ignore_errors=True)
        ours.append(options.megabytes / seconds(open_loader, folder, sources, tokenizer))
        theirs.append(options.megabytes / seconds(library_alone, tokenizer, texts))
    prepared, alone = statistics.median(ours), statistics.median(theirs)
    print(f"preparing {prepared:.1f} MB/s, the library alone {alone:.1f} MB/s: {prepared / alone:.0%}")


def peak_while_preparing(folder: Path, path: Path, tokenizer: str) -> tuple[float, float]:
    def peak() -> float:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024

    loaded, before = load_tokenizer(tokenizer), peak()
    open_loader(folder, [{"path": str(path)}], loaded)
    return before, peak()


def memory(folder: Path, options: argparse.Namespace) -> None:
    for megabytes in options.sizes:
        texts = documents(megabytes)
        path = folder / ("memory.txt" if options.one_line else "memory.jsonl")
        if options.one_line:
            with path.open("w") as file:
                file.writelines(text.replace("\n", " ") for text in texts)
        else:
            write_jsonl(path, texts)
        with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as fresh:
            before, after = fresh.submit(peak_while_preparing, folder, path, options.tokenizer).result()
        print(f"preparing {megabytes:,} MB: peak memory {after:.0f} MiB, of which {before:.0f} before it began")
        shutil.rmtree(folder / "cache")


def scan(folder: Path, options: argparse.Namespace) -> None:
    """Ready-made tokens in the page cache, with documents of about 1,000 tokens."""
    tokens = np.random.default_rng(0).integers(0, 256, 10**7, np.uint16)
    tokens[::1000] = 256
    (path := folder / "tokens.bin").write_bytes(tokens.tobytes() * 25)
    times = []
    for _ in range(options.rounds):
        shutil.rmtree(folder / "cache", ignore_errors=True)
        times.append(seconds(open_loader, folder, [{"path": str(path)}], load_tokenizer("bytes")))
    print(f"scanning: {250 / statistics.median(times):.0f} million tokens/s")


def loader(folder: Path, options: argparse.Namespace) -> None:
    """In CPU time: the loader is one thread that never waits, and other programs should not count against it."""
    timed = functools.partial(seconds, clock=time.process_time)
    paths = [write_jsonl(folder / f"{name}.jsonl", documents(30)) for name in ("web", "code", "books")]
    sources = [{"path": str(path), "weight": weight} for path, weight in zip(paths, (0.7, 0.25, 0.05), strict=True)]
    tokenizer = load_tokenizer("bytes")  # Only the ids matter here, and these are prepared at once.
    for seq_len, masking in [(2048, False), (2048, True), (512, False), (128, False)]:
        batches = open_loader(folder, sources, tokenizer, seq_len, document_masking=masking)
        took = timed(sum, (1 for _ in itertools.islice(batches, 3000)))
        rate = 3000 * 8 * seq_len / took / 1e6
        print(f"loader, 8 x {seq_len}, masking {'on' if masking else 'off'}: {rate:.1f} million tokens/s")
    for step in (1, 10**6):  # On a new loader each time, as after a resume.
        times = [timed(open_loader(folder, sources, tokenizer).dataset.__getitem__, step) for _ in range(15)]
        print(f"finding step {step:,}: {statistics.median(times) * 1e3:.2f} ms")


def main() -> None:
    parts = {"speed": speed, "memory": memory, "scan": scan, "loader": loader}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)} (default: all)")
    parser.add_argument("--tokenizer", default="openai-community/gpt2", help="as model.tokenizer")
    parser.add_argument("--megabytes", type=float, default=20, help="text for `speed`")
    parser.add_argument("--rounds", type=int, default=3, help="repeats of `speed` and `scan`")
    parser.add_argument("--sizes", type=int, nargs="+", default=[100, 1000], help="megabytes for `memory`")
    parser.add_argument("--one-line", action="store_true", help="`memory` reads one text file without a newline")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"{', '.join(unknown)} is none of {', '.join(parts)}")
    print(f"{usable_cores()} cores")
    for name in options.parts or parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](Path(folder), options)


if __name__ == "__main__":
    main()
