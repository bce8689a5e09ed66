"""Sets up the tests' process like that of a supervised run, and installs the hooks of tests/namespaces.py."""

import gc
import os

from tests.namespaces import pytest_pyfunc_call as pytest_pyfunc_call
from tests.namespaces import pytest_sessionstart as pytest_sessionstart

# As in a supervised run: with one thread, real ranks can be forked from this process.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["MKL_NUM_THREADS"] = "1"
# Likewise, so that the collector does not walk all of torch again and again.
gc.set_threshold(100_000)
