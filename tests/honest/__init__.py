"""A second correct trainer, written another way than the reference, for any choice of policies."""
