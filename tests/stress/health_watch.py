"""Times /health until stdin closes. It has a process of its own, so that the clients' GIL is not measured."""

import json
import select
import sys
import time
from http.client import HTTPConnection

connection, seconds = HTTPConnection(sys.argv[1], timeout=60), []
while not select.select([sys.stdin], [], [], 0.1)[0]:
    began = time.perf_counter()
    connection.request("GET", "/health")
    with connection.getresponse() as response:
        assert (response.status, json.load(response)) == (200, {"status": "ok"})
    seconds.append(time.perf_counter() - began)
print(json.dumps(seconds))
