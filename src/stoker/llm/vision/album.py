"""One conversation's images, on their way into its prompt."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from stoker.chat.conversation import MARKER, Conversation, Image
from stoker.chat.images.markers import take_images, unreadable
from stoker.chat.images.sources import Reader
from stoker.checkpoint.tokenizer import Tokenizer
from stoker.errors import RequestError
from stoker.llm.job import Submitting
from stoker.llm.vision.images import Picture, Shown, Vision


class Album:
    """Reads them, and raises RequestError. In its `conversation`, only their markers are left."""

    def __init__(self, vision: Vision, conversation: Conversation, salt: bytes) -> None:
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
                before, token, after = text.rpartition(tower.token)
                before, after = (before, after) if token else (text + tower.frame[0], tower.frame[1])
                pieces += before, picture.layout.text, after
        return "".join((*pieces, rendered[at:]))

    def submitting(self, rendered: str, tokens: Sequence[int], tokenizer: Tokenizer) -> Submitting | None:
        """`tokens` are those of `spell(rendered)`."""
        if not self._pictures:
            return None
        markers, token = MARKER.findall(rendered), self._vision.tower.token
        if set(markers) != self._pictures.keys():
            raise RequestError("the chat template leaves out one of the images", "messages")
        pictures = [self._pictures[each] for each in markers]
        ends = np.cumsum([0, *(each.layout.piece_tokens for each in pictures for _ in range(each.layout.pieces))])
        places = np.flatnonzero(np.asarray(tokens) == tokenizer.added_tokens.get(token, -1))
        if len(places) != ends[-1]:
            raise RequestError(
                f"the prompt has {len(places)} {token} tokens, but its images take {ends[-1]}", "messages"
            )
        return partial(self._vision.submitting, Shown(pictures, places[ends[:-1]].tolist()))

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
