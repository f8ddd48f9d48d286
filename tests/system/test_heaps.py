import platform
import subprocess
import sys

import pytest

THREADS = """
import ctypes, threading
from stoker.system.memory import share_heaps

share_heaps()
together = threading.Barrier(8)
threads = [threading.Thread(target=lambda: (bytearray(4096), together.wait())) for _ in range(8)]
[each.start() for each in threads], [each.join() for each in threads]
ctypes.CDLL(None).malloc_stats()
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc has these heaps")
def test_new_threads_add_no_heaps():
    environment = {"OPENBLAS_NUM_THREADS": "1"}  # or its threads would have made theirs already
    report = subprocess.run([sys.executable, "-c", THREADS], capture_output=True, check=True, env=environment).stderr
    assert report.count(b"Arena ") == 1
