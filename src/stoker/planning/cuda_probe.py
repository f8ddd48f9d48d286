"""Run as a script, prints what the CUDA driver says of its devices, as JSON.

Free memory can be asked only from a context, so this has a process of its own. It needs nothing but the standard
library, and numbers devices as PyTorch will, under CUDA_VISIBLE_DEVICES and MIG too.
"""

import ctypes
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p

LIBRARY = "libcuda.so.1"
_NO_DEVICE = 100
_INTEGRATED, _MAJOR, _MINOR = 18, 75, 76


class _DriverError(Exception):
    pass


class _Driver:
    def __init__(self) -> None:
        self.library = ctypes.CDLL(LIBRARY)

    def check(self, status: int) -> None:
        if status:
            text = c_char_p()
            self.library.cuGetErrorString(status, byref(text))
            raise _DriverError((text.value or b"error %d" % status).decode())

    def number(self, function: str, *arguments: int) -> int:
        value = c_int()
        self.check(getattr(self.library, function)(byref(value), *arguments))
        return value.value

    def describe(self, ordinal: int) -> dict[str, object]:
        device, name = self.number("cuDeviceGet", ordinal), ctypes.create_string_buffer(256)
        self.check(self.library.cuDeviceGetName(name, len(name), device))
        major, minor, integrated = (
            self.number("cuDeviceGetAttribute", a, device) for a in (_MAJOR, _MINOR, _INTEGRATED)
        )
        context, free, total, problem = c_void_p(), c_size_t(), c_size_t(), None
        try:
            self.check(self.library.cuDevicePrimaryCtxRetain(byref(context), device))
            self.check(self.library.cuCtxSetCurrent(context))
            self.check(self.library.cuMemGetInfo_v2(byref(free), byref(total)))
        except _DriverError as error:  # full, or held by another process: the others may still serve
            problem = str(error)
        return {
            "device": f"cuda:{ordinal}",
            "name": name.value.decode(errors="replace"),
            "free": free.value,
            "total": total.value,
            "capability": [major, minor],
            "unified": bool(integrated),
            "problem": problem,
        }


def _report(wanted: list[int]) -> dict[str, object]:
    driver = _Driver()
    try:
        if (status := driver.library.cuInit(0)) == _NO_DEVICE:
            return {}
        driver.check(status)
        count = driver.number("cuDeviceGetCount")
        ordinals = [each for each in wanted if each < count] or range(count)
        with ThreadPoolExecutor(max(1, count)) as pool:
            gpus = list(pool.map(driver.describe, ordinals))
        return {"version": driver.number("cuDriverGetVersion"), "gpus": gpus}
    except _DriverError as error:
        return {"problem": str(error)}


if __name__ == "__main__":
    print(json.dumps(_report([int(each) for each in sys.argv[1:]])))
