"""Carries out a run of the suite: it selects the laws, supervises the trainer, and gives the verdict.

A trainer may hang, crash or exit, and the user must still get a report. So the work is split between processes.
`certify.py` is the place to start. Beyond the glossary in docs/laws.md, these files share a few terms:

- The supervisor is the command line's own process, and never runs trainer code. Its child processes, the workers, do.
- The target is the trainer to judge, with its adapter. The order tells the workers the target, the laws and the
  options.
- The workers return one sweep for each probe, which holds the results of all that probe's cases. Orders and sweeps are
  files in a scratch folder, the journal.
- A check is the report's entry for one law. Its findings are the distinct ways in which the law broke, and a pin is a
  short text that identifies one of those in a later run.
"""
