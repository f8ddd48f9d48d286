"""A model's images: read and checked when a request comes, and encoded, each once, when it runs."""

import hashlib
import logging
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker.chat.conversation import MARKER, Conversation, Image
from stoker.chat.images.encoder import Check, Encoder, ProcessEncoder
from stoker.chat.images.markers import take_images, unreadable
from stoker.chat.images.outline import TowerOutline
from stoker.chat.images.sources import Reader
from stoker.chat.request import Submitting
from stoker.checkpoint.tokenizer import Tokenizer
from stoker.checkpoint.weight import Floats
from stoker.engine.interface import AnyEngine
from stoker.engine.request import Event, Failed, Media, Request
from stoker.errors import EngineError, RequestError, StokerError
from stoker.models.vision.tower import ImageGrid

if TYPE_CHECKING:
    from PIL.Image import Image as Pixels


log = logging.getLogger("stoker")
_LOW_DETAIL_TOKENS = 256
_decoding = threading.Lock()  # so that only one image at a time is in memory at its full size


class Picture(NamedTuple):
    """An image that is known to be sound. `key` is a hash of its file, its tenant and the tokens that it may take."""

    key: bytes
    data: bytes
    layout: ImageGrid


class Shown(NamedTuple):
    """A prompt's images in order, and the positions of their tokens."""

    pictures: Sequence[Picture]
    places: NDArray[np.intp]


class Vision:
    """Any thread may use it. One thread of its own loads the tower and encodes, a request at a time."""

    def __init__(self, outline: TowerOutline) -> None:
        self.tower, self.config, self._outline = outline.tower, outline.config, outline
        self._worker = ThreadPoolExecutor(1, "stoker-vision")
        self._encoder: Encoder | ProcessEncoder | None = None
        self._encoded = _Encoded(self.config.image_cache_memory)

    def read(self, image: Image, reader: Reader, salt: bytes) -> Picture:
        """Raises RequestError. It may wait for a download."""
        data, most = reader.read(image.source), self.config.max_image_tokens
        most = min(most, _LOW_DETAIL_TOKENS) if image.low_detail else most
        key = hashlib.sha256(b"%d:%b%b" % (most, hashlib.sha256(data).digest(), salt)).digest()
        if known := self._encoded.get(key):
            return Picture(key, data, known[0])
        with self._decoded(data) as pixels:
            return Picture(key, data, self.tower.lay_out(*pixels.size, most))

    @contextmanager
    def submitting(
        self, shown: Shown, engine: AnyEngine, request: Request, sink: Callable[[Event], None]
    ) -> Iterator[None]:
        """Submits the request once its images are encoded. When the block ends first, the work stops."""
        lock, left = threading.Lock(), False

        def check() -> None:
            if left:
                raise CancelledError
            if not engine.healthy:
                raise EngineError("the engine stopped")

        def submit() -> None:
            try:
                media = self._media(shown, check)
                with lock:
                    check()
                    engine.submit(replace(request, media=media), sink)
            except CancelledError:
                pass
            except Exception as error:
                if not isinstance(error, StokerError):
                    log.exception("encoding an image failed")
                sink(Failed(f"an image could not be encoded: {error}"))

        # A follow-up question need not wait behind other requests' images.
        if known := self._media_if_known(shown):
            engine.submit(replace(request, media=known), sink)
        else:
            self._worker.submit(submit)
        try:
            yield
        finally:
            with lock:
                left = True

    def unload(self) -> None:
        self._encoder, self._encoded = None, _Encoded(self.config.image_cache_memory)

    def _media_if_known(self, shown: Shown) -> list[Media] | None:
        known = [found[1] for each in shown.pictures if (found := self._encoded.get(each.key))]
        return self._placed(shown, known) if len(known) == len(shown.pictures) else None

    def _media(self, shown: Shown, check: Check) -> list[Media]:
        # Those that are known are taken first, or making room for a new one might push them out.
        found = {each.key: known[1] for each in shown.pictures if (known := self._encoded.get(each.key))}
        for picture in shown.pictures:
            if picture.key not in found:
                found[picture.key] = self._encode(picture, check)
        return self._placed(shown, [found[each.key] for each in shown.pictures])

    def _placed(self, shown: Shown, encoded: Sequence[Sequence[Floats]]) -> list[Media]:
        """A piece is several media if other tokens come between its own, as Pixtral's ends of rows do."""
        media, places = [], shown.places
        for picture, pieces in zip(shown.pictures, encoded, strict=True):
            grid = picture.layout.grid if self.tower.spatial else None
            own, places = np.split(places, [sum(map(len, pieces))])
            for index, (rows, at) in enumerate(zip(pieces, np.split(own, len(pieces)), strict=True)):
                for first, last in pairwise((0, *np.flatnonzero(np.diff(at) > 1) + 1, len(at))):
                    key = b"%b%d:%d" % (picture.key, index, first)
                    media.append(Media(int(at[first]), rows[first:last], key, grid, self.tower.bidirectional))
        return media

    def _encode(self, picture: Picture, check: Check) -> Sequence[Floats]:
        check()
        with self._decoded(picture.data) as pixels:
            pieces = list(self.tower.pieces(pixels, picture.layout))
        del pixels
        self._encoder = encoder = self._encoder or (ProcessEncoder if self._outline.on_torch else Encoder)(
            self._outline
        )
        try:
            embeddings = [encoder.encode(piece, check) for piece in pieces]
        except EngineError:
            self._encoder = None  # the next image loads it again
            raise
        self._encoded.put(picture.key, picture.layout, embeddings)
        return embeddings

    @contextmanager
    def _decoded(self, data: bytes) -> Iterator["Pixels"]:
        from stoker.chat.images.decoding import decode

        with _decoding:
            yield decode(data, self.config.max_image_pixels)


class _Encoded:
    """At most `limit` bytes of embeddings. The least recently used leave first."""

    def __init__(self, limit: int) -> None:
        self._room, self._limit = limit, limit
        self._entries: OrderedDict[bytes, tuple[ImageGrid, Sequence[Floats]]] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: bytes) -> tuple[ImageGrid, Sequence[Floats]] | None:
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
            return self._entries.get(key)

    def put(self, key: bytes, layout: ImageGrid, embeddings: Sequence[Floats]) -> None:
        with self._lock:
            if (size := sum(each.nbytes for each in embeddings)) > self._limit or key in self._entries:
                return
            self._entries[key], self._room = (layout, embeddings), self._room - size
            while self._room < 0:
                self._room += sum(each.nbytes for each in self._entries.popitem(last=False)[1][1])


class PromptImages:
    """Reads them, and raises RequestError. In its `conversation`, only their markers are left."""

    def __init__(self, vision: Vision, conversation: Conversation, tokenizer: Tokenizer, salt: bytes) -> None:
        tower, known = vision.tower, tokenizer.added_tokens
        self._token = tower.token if tower.token in known else tower.stand_in
        if self._token not in known:
            raise RequestError(f"the model's vocabulary lacks {tower.token}, which its vision tower needs", "messages")
        self._token_id = known[self._token]
        self._vision, self._reader, self._salt = vision, Reader(vision.config), salt
        self._pictures: dict[str, Picture] = {}
        self.conversation = take_images(conversation, self._take)

    def spell(self, rendered: str) -> str:
        """Puts each image's tokens where the template wrote its image token or, if it wrote none, at its marker."""
        tower, at = self._vision.tower, 0
        pieces: list[str] = []
        for marker in MARKER.finditer(rendered):
            if picture := self._pictures.get(marker[0]):
                text, at = rendered[at : marker.start()], marker.end()
                before, token, after = text.rpartition(tower.in_template)
                before, after = (before, after) if token else (text + tower.frame[0], tower.frame[1])
                pieces += before, picture.layout.text.replace(tower.token, self._token), after
        return "".join((*pieces, rendered[at:]))

    def submitting(self, rendered: str, tokens: Sequence[int]) -> Submitting | None:
        """`tokens` are those of `spell(rendered)`."""
        if not self._pictures:
            return None
        markers, token = MARKER.findall(rendered), self._token
        if set(markers) != self._pictures.keys():
            raise RequestError("the chat template leaves out one of the images", "messages")
        pictures = [self._pictures[each] for each in markers]
        count = sum(each.layout.pieces * each.layout.piece_tokens for each in pictures)
        places = np.flatnonzero(np.asarray(tokens) == self._token_id)
        if len(places) != count:
            raise RequestError(f"the prompt has {len(places)} {token} tokens, but its images take {count}", "messages")
        return partial(self._vision.submitting, Shown(pictures, places))

    def _take(self, image: Image, role: str) -> str:
        try:
            if role not in ("user", "tool"):
                raise RequestError("only a user's message or a tool's result may hold an image")
            if len(self._pictures) >= (most := self._vision.config.max_images):
                raise RequestError(f"the conversation has over {most} images (--max-images)")
            self._pictures[image.marker] = self._vision.read(image, self._reader, self._salt)
        except RequestError as error:
            if role == "tool":
                return unreadable(image.kind or "image", str(error))
            raise RequestError(f"{image.where}: {error}", image.where, "invalid_image") from None
        return image.marker
