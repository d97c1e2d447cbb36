"""The corpora `drawn-shapes*`: a coloured shape in a corner, with its caption. They are drawn into the cache."""

import base64
import gzip
import json
import random
from pathlib import Path

import numpy as np
from filelock import FileLock

from torchtitan_like.runtime.cache import make_cache_folder, write_atomically

VERSION = 1
"""Stored runs depend on what is drawn."""
SIDE = 32
COLOURS = {
    "red": (230, 40, 40),
    "green": (40, 200, 60),
    "blue": (60, 80, 240),
    "yellow": (240, 220, 40),
    "white": (240, 240, 240),
}
CORNERS = {"top left": (8, 8), "top right": (23, 8), "bottom left": (8, 23), "bottom right": (23, 23)}
SHAPES = ("circle", "square", "triangle", "cross")


def drawn_shapes(name: str, cache: Path) -> Path:
    """`-validation` has other drawings, and `-shuffled` has those with each caption under the next one's image."""
    make_cache_folder(cache / "drawn")
    path = cache / "drawn" / f"{name}-{VERSION}.jsonl.gz"
    with FileLock(path.with_suffix(".lock")):  # A second writer would change the time by which the file is known.
        if not path.exists():
            draw, count = (random.Random(0), 8000) if name == "drawn-shapes" else (random.Random(1), 256)
            captions, images = zip(*(_drawing(draw) for _ in range(count)), strict=True)
            if name.endswith("-shuffled"):
                images = images[1:] + images[:1]
            urls = (f"data:image/x-portable-pixmap;base64,{base64.b64encode(image).decode()}" for image in images)
            lines = (json.dumps({"image": url, "text": text}) + "\n" for url, text in zip(urls, captions, strict=True))
            write_atomically(path, gzip.compress("".join(lines).encode(), compresslevel=1))
    return path


def _drawing(draw: random.Random) -> tuple[str, bytes]:
    """Return a caption, and a PPM file, whose bytes depend on no library."""
    colour, shape, corner = (draw.choice(list(choices)) for choices in (COLOURS, SHAPES, CORNERS))
    radius = draw.uniform(5.5, 7)
    across, down = (centre + draw.uniform(-1, 1) for centre in CORNERS[corner])
    x, y = np.meshgrid((np.arange(SIDE) - across) / radius, (np.arange(SIDE) - down) / radius)
    in_square = np.maximum(abs(x), abs(y)) <= 1
    inside = {
        "circle": x * x + y * y <= 1,
        "square": in_square,
        "triangle": in_square & (2 * abs(x) <= 1 + y),
        "cross": in_square & (np.minimum(abs(x), abs(y)) <= 0.25),
    }[shape]
    background = [draw.randrange(40) for _ in range(3)]
    pixels = np.where(inside[..., None], COLOURS[colour], background).astype(np.uint8)
    return f"a {colour} {shape} at the {corner}", f"P6 {SIDE} {SIDE} 255\n".encode() + pixels.tobytes()
