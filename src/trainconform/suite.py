"""Exports every law as a pytest test, for projects that would rather use their own test run than the command line.

A test file needs only `from trainconform.suite import *`, and a fixture named `trainer` that returns an adapter.
"""

from trainconform.conformance import modules as _modules

_tests = {name: test for module in _modules() for name, test in vars(module).items() if name.startswith("test_")}
globals().update(_tests)
__all__ = list(_tests)
