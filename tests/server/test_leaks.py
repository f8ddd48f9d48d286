"""What a request or a model leaves behind once it has gone."""

import ctypes
import gc
import random
import socket
import struct
import sys
import weakref
from contextlib import closing

import pytest
import tokenizers

from stoker.checkpoint.tokenizer import Tokenizer
from stoker.checkpoint.windows import WINDOW
from stoker.config import ServerConfig
from stoker.server.http.connections import Connection
from stoker.server.pool import Pool
from stoker.server.protocols.openai.logprobs import token_name
from tests.fleet.services import wait_for
from tests.models.test_tokenizers import byte_level
from tests.server.harness import PATIENCE, serving_pool
from tests.stress.mixed_work import invent, words
from tests.stress.rig import ADAPTER, BASE, save_hybrid


@pytest.fixture
def served(tmp_path):
    adapter = (f"{ADAPTER}={tmp_path / ADAPTER}",)
    config = ServerConfig(model=str(save_hybrid(tmp_path)[0]), served_model_name=BASE, lora=adapter, threads=1)
    with closing(Pool.open(config)) as pool, serving_pool(pool, config) as served:
        yield served


@pytest.fixture
def tokenizer():
    return Tokenizer(tokenizers.Tokenizer.from_str(byte_level()))


def is_freed(reference):
    gc.collect()
    return reference() is None


def test_an_unloaded_model_is_freed_whatever_it_was_asked(served):
    rng, tokenizer = random.Random(0), weakref.ref(served.pool.entries[0].model.tokenizer)
    for work in {(each := invent(rng, [""])).kind: each for _ in range(100)}.values():
        served.http.post(work.path, json=work.body).raise_for_status()
    served.http.post("/v1/models/unload", json={"model": BASE}).raise_for_status()
    wait_for(lambda: is_freed(tokenizer))


def test_a_connection_that_was_reset_leaves_no_timer_to_hold_it(served, monkeypatch):
    lost, lose = [], Connection.connection_lost
    monkeypatch.setattr(Connection, "connection_lost", lambda *given: (lose(*given), lost.append(given[0])))
    with socket.create_connection(("127.0.0.1", served.port), PATIENCE) as client:
        client.sendall(b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n")
        client.recv(1)
        client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    wait_for(lambda: lost)
    timer = lost[0].timeout_keep_alive_task
    assert timer is None or timer.cancelled()


@pytest.mark.skipif(not hasattr(ctypes.CDLL(None), "mallinfo2"), reason="asks glibc")
def test_a_thread_keeps_none_of_the_words_that_it_tokenised(tokenizer):
    class Heap(ctypes.Structure):
        _fields_ = (("before", ctypes.c_size_t * 7), ("used", ctypes.c_size_t), ("after", ctypes.c_size_t * 2))

    heap, rng = ctypes.CDLL(None).mallinfo2, random.Random(0)
    heap.restype = Heap
    tokenizer.count("The first text builds the patterns.")
    before = heap().used
    for _ in range(100):
        tokenizer.count(words(rng, 900))
    assert heap().used - before < 200_000


def test_a_long_text_is_tokenised_without_an_object_for_each_token(tokenizer):
    runs = tokenizer.runs("1,2," * WINDOW)
    before = sys.getallocatedblocks()
    assert len(next(runs)) > WINDOW // 2
    assert sys.getallocatedblocks() - before < 1000


def test_a_replys_logprobs_share_their_tokens_names(tokenizer):
    assert all(token_name(tokenizer, token) is token_name(tokenizer, token) for token in range(tokenizer.vocab_size))
