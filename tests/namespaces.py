"""Runs a test that is marked `in_namespaces` where it can reach no process and no network but its own."""

import fcntl
import os
import shutil
import socket
import struct
import subprocess
import sys

import pytest

_INSIDE = "TRAINCONFORM_TEST_IN_NAMESPACES"
_SET_INTERFACE_FLAGS, _UP_AND_RUNNING = 0x8914, 0x41


def _unshare():
    for as_root in ([], ["--map-root-user"]) if shutil.which("unshare") else ():
        command = ["unshare", *as_root, "--net", "--pid", "--fork", "--mount-proc", "--kill-child"]
        if subprocess.run([*command, "true"], capture_output=True).returncode == 0:
            return command
    pytest.skip("needs network and PID namespaces")


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if not pyfuncitem.get_closest_marker("in_namespaces"):
        return None
    if _INSIDE in os.environ:
        with socket.socket() as any_socket:
            fcntl.ioctl(any_socket, _SET_INTERFACE_FLAGS, struct.pack("16sH14x", b"lo", _UP_AND_RUNNING))
        return None
    # The shell is the first process, so that it collects the orphans.
    command = [*_unshare(), "sh", "-c", '"$@"; exit', "sh", sys.executable, "-m", "pytest", "-q", pyfuncitem.nodeid]
    env = os.environ | {_INSIDE: "1"}
    done = subprocess.run(command, cwd=pyfuncitem.config.rootpath, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    if "1 skipped" in done.stdout:
        pytest.skip(done.stdout.strip().splitlines()[-2])
    return True
