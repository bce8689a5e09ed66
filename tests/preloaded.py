"""The server from which tests/warm.py forks each command imports this module once, so that the forks start fast."""

import gc
from importlib import import_module

from trainconform.conformance import all_laws
from trainconform.fixtures.adapters.trl.launcher import TrlLauncher
from trainconform.fixtures.hosting.preloading import preload_those_installed
from trainconform.fixtures.observe import loop

gc.disable()
all_laws()
for module in ("cli.run", "cli.replay", "cli.report", "cli.init", "runner.worker", "fixtures.sweeps.search"):
    import_module(f"trainconform.{module}")
# These are the libraries that a worker imports itself, before any trainer or stand-in.
loop.preload()
preload_those_installed(TrlLauncher.preloaded)
gc.freeze()
gc.enable()
