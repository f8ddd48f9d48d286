"""Times /health until stdin closes. It has a process of its own, so that the clients' GIL is not measured."""

import json
import select
import sys
import time
from contextlib import closing
from http.client import HTTPConnection

checks = []
while not select.select([sys.stdin], [], [], 0.1)[0]:
    began = time.monotonic()
    try:
        with closing(HTTPConnection(sys.argv[1], timeout=60)) as connection:
            connection.request("GET", "/health")
            response = connection.getresponse()
            status, body = response.status, json.load(response)
            assert status != 200 or body == {"status": "ok"}
    except OSError as error:
        status = repr(error)
    checks.append((began, time.monotonic() - began, status))
print(json.dumps(checks))
