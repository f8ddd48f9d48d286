"""Finished responses, in memory, for `previous_response_id` and `item_reference`."""

import threading
from collections import OrderedDict

import msgspec

from stoker.server.http.bodies import Json


class Record(msgspec.Struct):
    """`inputs` has every earlier turn too, so a record outlives those that it follows."""

    response: Json
    inputs: list[Json]


class Store:
    """Holds at most `limit` bytes of JSON, and drops the least recently used. Any thread may call it."""

    def __init__(self, limit: int) -> None:
        self._limit, self._size = limit, 0
        self._records: OrderedDict[str, bytes] = OrderedDict()
        self._lock = threading.Lock()

    def put(self, record: Record) -> bool:
        """False if it is too large to keep."""
        data = msgspec.json.encode(record)
        if len(data) > self._limit:
            return False
        with self._lock:
            self._records[record.response["id"]] = data
            self._size += len(data)
            while self._size > self._limit:
                self._size -= len(self._records.popitem(last=False)[1])
        return True

    def get(self, response_id: str) -> Record | None:
        with self._lock:
            if (data := self._records.get(response_id)) is None:
                return None
            self._records.move_to_end(response_id)
        return msgspec.json.decode(data, type=Record)

    def delete(self, response_id: str) -> bool:
        with self._lock:
            data = self._records.pop(response_id, b"")
            self._size -= len(data)
        return bool(data)

    def output_item(self, wanted: str) -> Json | None:
        record = self.get("resp_" + wanted.partition("_")[2].partition("_")[0])
        return next((item for item in record.response["output"] if item["id"] == wanted), None) if record else None


def item_id(prefix: str, response_id: str, place: object) -> str:
    """It names its response, so the store needs no index of items."""
    return f"{prefix}_{response_id.removeprefix('resp_')}_{place}"
