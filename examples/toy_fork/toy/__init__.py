"""A toy trainer with two steps of a real one's data path."""
