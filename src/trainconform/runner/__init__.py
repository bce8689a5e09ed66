"""Turns a request into a report: selects laws, supervises the trainer, and gives the verdict."""
