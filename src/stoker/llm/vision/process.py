"""A vision tower on the torch back end, in a process of its own.

The server's process imports no torch, and the engine's cannot capture a CUDA graph while another thread uses the GPU.
"""

import pickle
import subprocess
import weakref

from stoker.checkpoint.weight import Bytes, Floats
from stoker.engine.process_link import Link, how_it_ended, spawn
from stoker.errors import EngineError
from stoker.llm.vision.encoder import Check, Encoder
from stoker.llm.vision.outline import TowerOutline


class ProcessEncoder:
    """As `Encoder`. The process ends when nothing refers to this, and at its first failure."""

    def __init__(self, outline: TowerOutline) -> None:
        self._process, self._link = spawn(__name__, own_session=True)
        self._end = weakref.finalize(self, _end, self._process, self._link)
        self._link.send(pickle.dumps(outline))

    def encode(self, piece: Bytes, check: Check) -> Floats:
        check()
        self._link.send(pickle.dumps(piece))
        data = self._link.receive()
        answer: Floats | str | None = None if data is None else pickle.loads(data)
        if answer is None or isinstance(answer, str):
            self._end()
            raise EngineError(answer or f"the vision tower's process {how_it_ended(self._process.wait())}")
        return answer


def _end(process: subprocess.Popen[bytes], link: Link) -> None:
    process.kill()
    process.wait()
    link.close()


def main() -> None:
    link, encoder = Link.to_parent(), None
    outline = pickle.loads(link.receive() or pickle.dumps(None))
    while data := link.receive():
        answer: Floats | str
        try:
            encoder = encoder or Encoder(outline)
            answer = encoder.encode(pickle.loads(data), lambda: None)
        except Exception as error:
            answer = str(error).partition("\n")[0] or repr(error)
        link.send(pickle.dumps(answer))
