"""One image: from how a record gives it to its bytes, and from those to pixels. A `ValueError` says what is wrong."""

import base64
import io
import os
import warnings
from pathlib import PurePath
from typing import Any, NamedTuple

from PIL import Image, ImageOps

from torchtitan_like.data.listing.file_names import is_remote
from torchtitan_like.data.reading.readers import MAX_RECORD_CHARACTERS
from torchtitan_like.data.reading.records import shown
from torchtitan_like.data.reading.webdataset import Binary
from torchtitan_like.redact import redact
from torchtitan_like.runtime.retry import RetryBudget, first_line, with_retries

MAX_BYTES = MAX_RECORD_CHARACTERS
_ONLY_TEXT = 'image_field = "" reads only the text'
_RETRY_SECONDS = 10
"""Many URLs of a crawl are dead, so no long outage is waited out."""
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")
"""Pillow knows others, but would hand some of them to another program."""
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # At twice that size it refuses.


class ImageFile(NamedTuple):
    name: str
    """What messages and `peek` call it."""
    content: bytes
    path: str | None = None
    """A local file that has the content from `offset` on, so that the cache needs no copy."""
    offset: int = 0


def fetch_image(
    given: Any, folder: str, may_download: bool = False, archive: str | None = None, is_foreign: bool = False
) -> ImageFile:
    """Relative paths start at `folder`. `archive` is the tar file that is being read, if it can be read in place.

    A record that `is_foreign` has come from a URL, so it may name no file of this machine outside that folder.
    """
    if isinstance(given, Binary):
        return ImageFile(given.name, given.content, archive, given.offset)
    if isinstance(given, dict) and isinstance(given.get("bytes"), bytes):  # A column of `datasets`.
        return ImageFile(str(given.get("path") or "(in the record)"), given["bytes"])
    if isinstance(given, bytes):
        return ImageFile("(in the record)", given)
    name = given.get("path") or given.get("url") if isinstance(given, dict) else given
    if not isinstance(name, str):
        raise ValueError(f"an image is {shown(given)}, where a path, bytes or a data: URL belongs ({_ONLY_TEXT})")
    name = name.strip()
    if name.startswith("data:"):
        try:
            return ImageFile("(in the record)", base64.b64decode(name.partition(",")[2]))
        except ValueError as error:
            raise ValueError(f"an image's data: URL is not base64 ({error})") from None
    path = name if is_remote(name) else os.path.join(folder, name.removeprefix("file://"))
    if is_remote(path):
        return ImageFile(redact(path), _download(path, may_download))
    path = os.path.abspath(path if os.path.exists(path) else path.replace("\\", "/"))  # As written on Windows.
    if is_foreign and not PurePath(path).is_relative_to(folder):
        raise ValueError(
            f"a record from a URL names {path:.300} on this machine, which is read only if the image_folder in "
            "[[data.sources]] contains it"
        )
    if not os.path.isfile(path):
        hint = "" if os.path.isabs(name) else " (image_folder in [[data.sources]] says where relative paths start)"
        raise ValueError(f"the image {path:.300} does not exist{hint}")
    return ImageFile(path, read_file(path, 0, MAX_BYTES + 1), path)


def read_file(path: str, offset: int, size: int) -> bytes:
    try:
        with open(path, "rb") as file:
            file.seek(offset)
            return file.read(min(size, os.fstat(file.fileno()).st_size))
    except OSError as error:
        raise ValueError(f"the image {path} cannot be read ({error.strerror})") from None


def _download(url: str, is_allowed: bool) -> bytes:
    if not is_allowed:
        raise ValueError(
            f"the image {redact(url):.300} is a URL (in [[data.sources]], fetch_images = true downloads such images, "
            f"and {_ONLY_TEXT})"
        )
    if "::" in url.partition("://")[0] or "::" in url.partition("://")[2].partition("/")[2]:
        raise ValueError(f"the image {redact(url):.300} is a chain of URLs, and only a plain one is downloaded")
    import fsspec

    def attempt() -> bytes:
        system, path = fsspec.url_to_fs(url)
        if getattr(system, "local_file", False):
            raise ValueError("it is a file of this machine, which takes a plain path")
        options = {"block_size": 0} if url.startswith("http") else {}  # Not every web server knows ranges.
        content = bytearray()
        with system.open(path, "rb", **options) as file:
            while len(content) <= MAX_BYTES and (piece := file.read(2**20)):
                content += piece
        return bytes(content)

    try:
        with RetryBudget(_RETRY_SECONDS).applied():
            return with_retries(attempt)
    except Exception as error:  # Each file system has the errors of its own HTTP client.
        reason = "it was not found" if isinstance(error, FileNotFoundError) else redact(first_line(error))
        raise ValueError(f"the image {redact(url):.300} could not be downloaded ({reason})") from None


def decode(file: ImageFile) -> Image.Image:
    """As `transformers.image_utils.load_image`: turned as its EXIF says, and converted to RGB without a background."""
    if len(file.content) > MAX_BYTES:
        raise ValueError(f"the image {file.name} is larger than {MAX_BYTES >> 20} MiB, the limit for one")
    try:
        image = Image.open(io.BytesIO(file.content), formats=_FORMATS)
        ImageOps.exif_transpose(image, in_place=True)
        return image.convert("RGB")
    except Image.DecompressionBombError:
        most = 2 * (Image.MAX_IMAGE_PIXELS or 0)
        raise ValueError(f"the image {file.name} has more than {most:,} pixels, the limit for one") from None
    except Image.UnidentifiedImageError:
        raise ValueError(f"the image {file.name} is broken, or none of {', '.join(_FORMATS)}") from None
    except Exception as error:  # Pillow's decoders raise many kinds.
        raise ValueError(f"the image {file.name} is broken ({first_line(error)})") from None
