"""Holds a second correct trainer, which follows any choice of policies and is written unlike the reference.

A law that rejects it has raised a false alarm.
"""
