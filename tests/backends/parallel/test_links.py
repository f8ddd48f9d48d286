"""How ranks meet and part, with no torch."""

import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from stoker.backends.parallel import messages, network
from stoker.backends.parallel.network import Followers
from stoker.backends.runner import Batch, Chunk, Readout, Sampling
from stoker.errors import ConfigError, EngineError
from stoker.system.children import Link

TERMS = messages.Terms((9,), 64, 16, 4)


def test_a_step_crosses_with_its_arrays():
    floats, positions = np.arange(6, dtype=np.float32).reshape(2, 3), np.arange(6, dtype=np.int32).reshape(3, 2)
    chunk = Chunk([-1, np.int64(-1)], 7, [[3, -1]], 2, [(8, 5)], 1, False, floats, positions)
    batch = Batch([chunk], [Readout(1, Sampling(1, 0, 1, 0, 0.5), top=4)])
    step = messages.decode_order(messages.encode(messages.Step.of([(0, 1, 2), (1, 4, None)], batch)))
    assert (step.moves, step.batch().readouts) == ([(0, 1, 2), (1, 4, None)], [Readout(1, 0)])
    got = step.batch().chunks[0]
    assert (got.tokens, got.position, got.tables, got.state, got.snapshots) == ([-1, -1], 7, [[3, -1]], 2, [[8, 5]])
    assert (got.adapter, got.causal) == (1, False)
    np.testing.assert_array_equal(got.embeddings, floats, strict=True)
    np.testing.assert_array_equal(got.rope_positions, positions, strict=True)


def test_only_the_missing_ranks_of_a_like_host_are_admitted():
    def hello(rank, dtype="float16"):
        return messages.encode(messages.Hello({"dtype": dtype}, rank, TERMS))

    with network.listen("127.0.0.1", 0) as listener, ThreadPoolExecutor(1) as background:
        port = listener.getsockname()[1]
        with pytest.raises(ConfigError, match=f"cannot listen for other ranks at 127.0.0.1:{port}"):
            network.listen("127.0.0.1", port)
        admitted = background.submit(list, network.admit(listener, range(1, 2), {"dtype": "float16"}))
        links = []
        for message, reason in (
            (b"GET / HTTP/1.1", "not a rank"),
            (hello(1, "float32"), "dtype is 'float16' on rank 0, but 'float32' on rank 1"),
            (hello(0), "its own --node-rank"),
            (hello(1), None),
        ):
            links.append(network.dial("127.0.0.1", port))
            links[-1].send(message)
            assert not reason or reason in messages.decode_order(links[-1].receive()).reason
        ((first, link),) = admitted.result()
        assert (first.rank, first.terms) == (1, TERMS)
        for each in (*links, link):
            each.close()


def test_a_lost_rank_wakes_the_leader_and_ends_the_others():
    followers, theirs = Followers(), []
    for rank in (1, 2):
        ours, other = map(Link, socket.socketpair())
        followers.add(rank, ours)
        theirs.append(other)
    theirs[0].send(messages.encode(messages.Done()))
    theirs[1].close()
    with pytest.raises(EngineError, match="rank 2 was lost"):
        followers.gather()
    assert theirs[0].receive() is None
    with pytest.raises(EngineError, match="rank 2 was lost"):
        followers.send(messages.Go())
    theirs[0].close()
