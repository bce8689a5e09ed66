"""Every check, for a fork's own pytest run: `from trainconform.suite import *`, and a `trainer` fixture."""

from trainconform.conformance import modules as _modules

_tests = {name: test for module in _modules() for name, test in vars(module).items() if name.startswith("test_")}
globals().update(_tests)
__all__ = list(_tests)
