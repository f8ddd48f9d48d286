"""The soak's ordinary clients, and the record of what they and the faults found."""

import math
import time
import uuid
from collections import defaultdict
from contextlib import contextmanager
from dataclasses import dataclass, field

from tests.stress.mixed_work import essence, invent
from tests.stress.rig import PATIENCE, sent

EXCUSED = "503 from a fault"


class Unavailable(Exception):
    """A 503."""


@dataclass
class Injection:
    """A fault, from its start until the server has recovered. `outage` is the server whose child it hit, if any."""

    kind: str
    outage: object
    began: float
    ended: float = math.inf


@dataclass
class Findings:
    failures: list = field(default_factory=list)
    injections: list = field(default_factory=list)
    events: list = field(default_factory=list)
    seconds: defaultdict = field(default_factory=lambda: defaultdict(list))  # by kind of work
    resident: list = field(default_factory=list)
    health: list = field(default_factory=list)  # when each check began, its seconds and its status
    endings: list = field(default_factory=list)  # seconds from SIGTERM
    servers: list = field(default_factory=list)
    stats: dict = field(default_factory=dict)

    def injected_during(self, began, ended):
        return [each for each in self.injections if each.began <= ended and began <= each.ended]

    def in_outage(self, server, began, ended=math.inf):
        return any(each.outage is server for each in self.injected_during(began, ended))

    @contextmanager
    def checking(self, what, server=None):
        """Records an error as a failure, unless it is a 503 while a child of `server` was stopped or killed."""
        began = time.monotonic()
        try:
            yield
        except Exception as error:
            if isinstance(error, Unavailable) and server and self.in_outage(server, began):
                self.events.append(EXCUSED)
            else:
                self.failures.append(f"{what}: {error!r}")


def wait_until(condition, what):
    deadline = time.monotonic() + PATIENCE
    while not (found := condition()):
        assert time.monotonic() < deadline, f"waited {PATIENCE} s for {what}"
        time.sleep(0.2)
    return found


def check_status(response, data, expected=200):
    if response.status == 503:
        raise Unavailable(data[:300])
    assert response.status == expected, f"{response.status} {data[:300]!r}"


def answer(address, work, pause=0.0):
    """None if the queue was full."""
    with sent(address, work.path, work.body) as connection:
        response, data = connection.getresponse(), b""
        if response.status == 429:
            time.sleep(int(response.headers["retry-after"]))
            return None
        while pause and len(data) < 4096 and (piece := response.read(256)):
            data += piece
            time.sleep(pause)
        data += response.read()
        check_status(response, data)
        return essence(work, data)


def compare(address, work, expected):
    found = wait_until(lambda: answer(address, work), "room in the queue")
    assert found == expected, "the answer differs from the idle server's"


def uncached(work):
    """So that its image is encoded again, and its prompt is computed in the same steps."""
    return work._replace(body=work.body | {"cache_salt": uuid.uuid4().hex})


def walk_away(address, work, rng):
    """Under this load, leaving at once finds it queued, and leaving after a while finds it anywhere."""
    when = rng.choice(["at once", "after a while", *["in decode"] * bool(work.body.get("stream"))])
    with sent(address, work.path, work.body) as connection:
        if when == "in decode":
            connection.getresponse().read(600)
        else:
            time.sleep(0.01 if when == "at once" else rng.uniform(0, 3))
    return f"left {when}"


def mixed_client(server, known, openings, rng, done, findings):
    while not done.is_set() and server.process.poll() is None:
        work, expected = rng.choice(known) if rng.random() < 0.6 else (invent(rng, openings), None)
        manner, began = rng.random(), time.monotonic()
        needs_renderer = work.path not in ("/v1/completions", "/v1/embeddings")
        with findings.checking(work.kind, server if needs_renderer else None):
            if manner < 0.2:
                findings.events.append(walk_away(server.address, work, rng))
            elif (found := answer(server.address, work, 0.2 * (manner < 0.3))) is None:
                findings.events.append("refused with 429")
            else:
                assert expected in (None, found), "the answer differs from the idle server's"
                findings.events.append("compared" if expected else "new")
                if manner >= 0.3:
                    findings.seconds[work.kind].append(time.monotonic() - began)


def repeating_client(server, work, expected, done, findings):
    while not done.wait(0.5) and server.process.poll() is None:
        with findings.checking(work.kind, server):
            compare(server.address, uncached(work), expected)
            findings.events.append("compared")
