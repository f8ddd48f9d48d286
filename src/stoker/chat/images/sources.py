"""The bytes of an image: from the request itself, or from a host or a folder that the operator allows."""

import binascii
import os
import re
import stat
import time
from pathlib import Path
from urllib.parse import unquote, unquote_to_bytes

from stoker.config import Config
from stoker.errors import ConfigError, RequestError
from stoker.system.files import opened_below

_SCHEME = re.compile(r"([a-z][a-z0-9+.-]{0,30}):", re.IGNORECASE)
_FILE_URL = re.compile(r"file:(?://(?:localhost)?)?(/(?!/).*)", re.IGNORECASE | re.DOTALL)
_URL_SAFE = bytes.maketrans(b"-_", b"+/")


def check_folders(config: Config) -> None:
    for folder in config.allowed_image_folder:
        if not os.path.isdir(os.path.expanduser(folder)):
            raise ConfigError(f"allowed_image_folder: {folder} is not a folder")


class Reader:
    """Reads one request's images. Their downloads share one allowance of time."""

    def __init__(self, config: Config) -> None:
        self._config, self._seconds_left = config, config.image_fetch_timeout

    def read(self, source: object) -> bytes:
        """Text is a URL or a path. Bytes, path objects and Pillow images can come only from this program itself."""
        if isinstance(source, str):
            data = self._named(source.strip())
        elif isinstance(source, bytes | bytearray | memoryview):
            data = bytes(source)
        elif isinstance(source, os.PathLike):
            data = self._file(Path(os.path.realpath(source)).parent, Path(os.path.realpath(source)))
        else:
            from stoker.chat.images.decoding import as_file

            return as_file(source, self._config.max_image_pixels)
        if len(data) > (limit := self._config.max_image_size):
            raise RequestError(f"the image is over the limit of {limit} bytes (--max-image-size)")
        return data

    def _named(self, text: str) -> bytes:
        scheme = found[1].lower() if (found := _SCHEME.match(text)) else ""
        if scheme == "data":
            return _inline(text)
        if scheme in ("http", "https"):
            return self._download(text)
        if local := _FILE_URL.fullmatch(text):
            return self._allowed_file(unquote(local[1]))
        if scheme or not text:
            raise RequestError("the image's URL must begin with data:, https://, http:// or file:///")
        return self._allowed_file(text)

    def _download(self, url: str) -> bytes:
        from stoker.chat.images.download import download

        began = time.monotonic()
        try:
            return download(url, self._config.allowed_image_host, self._config.max_image_size, self._seconds_left)
        except TimeoutError:
            seconds = self._config.image_fetch_timeout
            raise RequestError(f"the images did not arrive within {seconds:g} s (--image-fetch-timeout)") from None
        finally:
            self._seconds_left -= time.monotonic() - began

    def _allowed_file(self, path: str) -> bytes:
        folders = [Path(os.path.realpath(os.path.expanduser(each))) for each in self._config.allowed_image_folder]
        try:
            real = Path(os.path.realpath(path)) if folders and len(path) <= 4096 else None
        except (OSError, ValueError):
            real = None
        for folder in folders:
            if real and real.is_relative_to(folder):
                return self._file(folder, real)
        # The same words whether or not it exists.
        raise RequestError(
            f"{path!r:.100} is not a file in a folder that --allowed-image-folder names; "
            "send the image as a data URL, such as data:image/png;base64,..."
        )

    def _file(self, folder: Path, real: Path) -> bytes:
        """Goes down from `folder` a name at a time, so that a link put there since the check is not followed."""
        try:
            with opened_below(folder, real.relative_to(folder).parts) as descriptor:
                if not stat.S_ISREG((status := os.fstat(descriptor)).st_mode):
                    raise RequestError(f"{real.name!r:.100} is not a regular file")
                with open(descriptor, "rb", closefd=False) as file:
                    return file.read(min(status.st_size, self._config.max_image_size + 1))
        except OSError as error:
            raise RequestError(f"{real.name!r:.100} cannot be read: {error.strerror}") from None


def _inline(url: str) -> bytes:
    """The declared type is not trusted. Base64 may be wrapped, unpadded or URL-safe."""
    header, comma, text = url.partition(",")
    if not comma:
        raise RequestError("the image's data URL has no comma; its form is data:image/png;base64,...")
    try:
        data = unquote_to_bytes(text)
        if not header.lower().rstrip().endswith("base64"):
            return data
        data = data.translate(_URL_SAFE, b" \t\r\n").rstrip(b"=")
        return binascii.a2b_base64(data + b"=" * (-len(data) % 4), strict_mode=True)
    except ValueError:
        raise RequestError("the image's data is not valid base64") from None
