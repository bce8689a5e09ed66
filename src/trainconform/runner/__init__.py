"""Turns a request into a report: selects laws, supervises the trainer, and gives the verdict.

The supervisor is the command line's own process, and never runs trainer code. It writes an order for its workers, which
are child processes. They return one sweep for each probe, which holds the results of all that probe's cases.
"""
