"""The `trainconform` command line.

`main.py` parses the arguments, and calls `main(args)` in the module that has the command's name, which returns the exit
status. `pinning.py`, `scaffold.py`, `requirements.py` and `miles_runner.py` are helpers of `init` and `ci`. The checks
themselves are run by `trainconform.runner`, whose docstring explains targets and orders.

A "fork" here is the user's repository, whether it holds a changed trainer or only a training script.
"""
