"""What a file's name says of its format."""

import os

IMAGE_ENDINGS = (".jpg", ".jpeg", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif", ".ppm", ".pgm")
TOKEN_ENDINGS = (".bin", ".npy", ".ds")
FORMATS = {
    **dict.fromkeys((".txt", ".text", ".md", ".rst"), "text"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "jsonl"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".arrow", ".feather", ".ipc"), "arrow"),
    **dict.fromkeys((".tar", ".tgz"), "tar"),
    **dict.fromkeys(TOKEN_ENDINGS, "tokens"),
}
COMPRESSED = (".gz", ".gzip", ".zst", ".zstd", ".xz", ".bz2")


def is_remote(path: str) -> bool:
    return "://" in path and not path.startswith("file://")


def plain_name(path: str) -> str:
    """Strip a URL of its query, and of the archive that holds it."""
    return path.partition("::")[0].partition("?")[0] if is_remote(path) else path


def extension(path: str) -> str:
    """Return the extension in lower case, passing over that of a compression."""
    stem, last = os.path.splitext(plain_name(path).lower())
    return os.path.splitext(stem)[1] if last in COMPRESSED else last


def format_by_name(path: str) -> str | None:
    return FORMATS.get(extension(path))
