"""Keeps the tests that are marked `in_namespaces` where they can reach no process and no network but their own.

`python -m tests.namespaces PYTEST_ARGUMENTS` runs them all in one pytest. Any other pytest starts one for each.
"""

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
    """Returns the command that runs another in new namespaces, or None where the system has none."""
    for as_root in ([], ["--map-root-user"]) if shutil.which("unshare") else ():
        command = ["unshare", *as_root, "--net", "--pid", "--fork", "--mount-proc", "--kill-child"]
        if subprocess.run([*command, "true"], capture_output=True).returncode == 0:
            return command
    return None


def _run_pytest(unshare, arguments, **options):
    # The shell is the first process, so that it collects the orphans.
    command = [*unshare, "sh", "-c", '"$@"; exit', "sh", sys.executable, "-m", "pytest", *arguments]
    return subprocess.run(command, env=os.environ | {_INSIDE: "1"}, **options)


def pytest_sessionstart():
    if _INSIDE in os.environ:
        with socket.socket() as any_socket:
            fcntl.ioctl(any_socket, _SET_INTERFACE_FLAGS, struct.pack("16sH14x", b"lo", _UP_AND_RUNNING))


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if _INSIDE in os.environ or not pyfuncitem.get_closest_marker("in_namespaces"):
        return None
    if not (unshare := _unshare()):
        pytest.skip("needs network and PID namespaces")
    done = _run_pytest(
        unshare, ["-q", pyfuncitem.nodeid], cwd=pyfuncitem.config.rootpath, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    if "1 skipped" in done.stdout:
        pytest.skip(done.stdout.strip().splitlines()[-2])
    return True


if __name__ == "__main__":
    arguments = ["-m", "in_namespaces", *sys.argv[1:]]
    sys.exit(_run_pytest(unshare, arguments).returncode if (unshare := _unshare()) else pytest.main(arguments))
