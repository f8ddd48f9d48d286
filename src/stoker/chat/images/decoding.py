"""From an image file to upright RGB pixels."""

from io import BytesIO

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from stoker.errors import RequestError

# Pillow knows many more, some by running other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")
_LONGEST_SIDE = 65535  # resizing takes about 50 bytes for each pixel along a side
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def decode(data: bytes, max_pixels: int) -> Image.Image:
    """Its first frame. The size is checked before any pixel is read."""
    try:
        return _as_shown(Image.open(BytesIO(data), formats=_FORMATS), max_pixels)
    except RequestError:
        raise
    except UnidentifiedImageError:
        raise RequestError(f"the image is corrupt, or is not one of {', '.join(_FORMATS)}") from None
    except Image.DecompressionBombError:
        raise RequestError(f"the image is over the limit of {max_pixels} pixels (--max-image-pixels)") from None
    except Exception as error:  # Pillow's parsers raise whatever a damaged file leads them to.
        raise RequestError(f"the image is corrupt: {error!s:.200}") from None


def as_file(image: object, max_pixels: int) -> bytes:
    """A file with the pixels of a Pillow image, which is left as it is."""
    if not isinstance(image, Image.Image):
        raise RequestError("the image must be given as a data URL, such as data:image/png;base64,...")
    try:
        _as_shown(image, max_pixels).save(file := BytesIO(), "BMP")
    except RequestError:
        raise
    except (OSError, ValueError) as error:
        raise RequestError(f"the image cannot be read: {error!s:.200}") from None
    return file.getvalue()


def _as_shown(image: Image.Image, max_pixels: int) -> Image.Image:
    width, height = image.size
    if width * height > max_pixels:
        raise RequestError(f"the image is {width}x{height}, over the limit of {max_pixels} pixels (--max-image-pixels)")
    if not 0 < min(width, height) <= max(width, height) <= _LONGEST_SIDE:
        raise RequestError(f"the image is {width}x{height}, but a side must be from 1 to {_LONGEST_SIDE} pixels")
    image.load()
    # Pillow's own exif_transpose writes the tags back, and fails on odd ones that cameras leave.
    turn = _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    image = _rgb(image)
    return image if turn is None else image.transpose(turn)


def _rgb(image: Image.Image) -> Image.Image:
    if image.mode in ("I", "F"):
        raise RequestError("the image has 32-bit samples, whose range is unknown; save it with 8 or 16")
    if image.mode.startswith("I;16"):  # Pillow would clip these, and not scale them
        deep, clear = np.asarray(image), image.info.get("transparency")
        levels = np.rint(np.arange(65536) / 257).astype(np.uint8)
        if isinstance(clear, int):
            levels[clear] = 255
        image = Image.fromarray(levels[deep])
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    layer, white = image.convert("RGBA"), Image.new("RGB", image.size, "white")
    white.paste(layer, mask=layer)
    return white
