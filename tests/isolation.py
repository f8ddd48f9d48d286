"""A network namespace with only loopback, for outside programs that would otherwise call home."""

import fcntl
import shutil
import socket
import struct
import subprocess

import pytest

ISOLATED = ["unshare", "--map-root-user", "--net"]


def require_isolation():
    if not shutil.which("unshare") or subprocess.run([*ISOLATED, "true"]).returncode:
        pytest.skip("cannot make a network namespace")


def raise_loopback():
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "this is not a loopback-only namespace"
    set_flags, up = 0x8914, 1
    with socket.socket() as control:
        fcntl.ioctl(control, set_flags, struct.pack("16sH22x", b"lo", up))
