import random
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from stoker.chat.images.decoding import as_file, decode
from stoker.errors import RequestError
from tests.chat.images.towers import file_of, picture

LIMIT = 1 << 20
IMAGE = picture(12, 7)
WHITE, RED = (255, 255, 255), (255, 0, 0)


def pixels(data):
    image = decode(data, LIMIT)
    assert image.mode == "RGB"
    return [tuple(each) for each in np.asarray(image).reshape(-1, 3).tolist()]


def row(mode, *values):
    image = Image.new(mode, (len(values), 1))
    for x, value in enumerate(values):
        image.putpixel((x, 0), value)
    return image


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_exif_rotation(format, orientation):
    (exif := Image.Exif())[0x0112] = orientation
    stored = decode(file_of(IMAGE, format), LIMIT).copy()
    stored.info = {"exif": exif.tobytes()}
    assert np.array_equal(decode(file_of(IMAGE, format, exif=exif), LIMIT), ImageOps.exif_transpose(stored))


def test_transparency_is_laid_on_white():
    rgba = row("RGBA", (0, 0, 0, 0), (*RED, 255), (0, 0, 0, 128))
    assert pixels(file_of(rgba)) == pixels(as_file(rgba, LIMIT)) == [WHITE, RED, (127,) * 3]
    assert pixels(file_of(row("LA", (0, 0), (9, 255)))) == [WHITE, (9, 9, 9)]
    assert pixels(file_of(row("RGB", (1, 2, 3), RED), transparency=(1, 2, 3))) == [WHITE, RED]
    (palette := row("P", 0, 1)).putpalette([0, 0, 0, *RED])
    assert pixels(file_of(palette, transparency=0)) == pixels(file_of(palette, "GIF", transparency=0)) == [WHITE, RED]


def test_greys():
    assert pixels(file_of(row("L", 0, 77))) == [(0, 0, 0), (77, 77, 77)]
    assert pixels(file_of(row("1", 0, 1))) == [(0, 0, 0), WHITE]
    for mode, format in (("I;16", "PNG"), ("I;16", "TIFF"), ("I;16B", "TIFF")):
        assert pixels(file_of(row(mode, 0, 77 * 257, 65535), format)) == [(0, 0, 0), (77, 77, 77), WHITE]
    assert pixels(file_of(row("I;16", 0, 257), transparency=0)) == [WHITE, (1, 1, 1)]


@pytest.mark.parametrize("format", ["JPEG", "TIFF"])
def test_cmyk(format):
    for ink, colour in (((0, 255, 255, 0), RED), ((0, 0, 0, 0), WHITE), ((0, 0, 0, 255), (0, 0, 0))):
        np.testing.assert_allclose(pixels(file_of(row("CMYK", ink), format)), [colour], atol=2)


def test_an_animation_gives_its_first_frame():
    assert pixels(file_of(row("RGB", RED), "GIF", save_all=True, append_images=[row("RGB", WHITE)])) == [RED]


def png_claiming(width, height):
    data = file_of(IMAGE)
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is corrupt, or is not one of JPEG, PNG"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 1 1\n", "is not one of"),
        (b'<svg xmlns="http://www.w3.org/2000/svg"/>', "is not one of"),
        (file_of(IMAGE)[:-60], "is corrupt"),
        (file_of(picture(64, 64), "JPEG")[:-200], "is corrupt"),
        (png_claiming(2000, 2000), r"is 2000x2000, over the limit of 1048576 pixels \(--max-image-pixels\)"),
        (png_claiming(60000, 60000), "over the limit"),
        (png_claiming(1, 1000000), "a side must be from 1 to 65535"),
        (file_of(row("F", 0.5), "TIFF"), "32-bit"),
    ],
    ids=range(9),
)
def test_refusals(data, message):
    with pytest.raises(RequestError, match=message):
        decode(data, LIMIT)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF"])
def test_a_damaged_file_is_read_or_refused(format):
    chance, refused = random.Random(0), 0
    for _ in range(60):
        data = bytearray(file_of(IMAGE, format))
        for _ in range(3):
            data[chance.randrange(min(len(data), 200))] = chance.randrange(256)
        try:
            assert decode(bytes(data), LIMIT).mode == "RGB"
        except RequestError:
            refused += 1
    assert refused
