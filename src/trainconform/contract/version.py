"""The version of trainconform."""

VERSION = "0.1.0"
