"""Cases: plain data that is saved as JSON. Tensors are derived from `seed` and the shapes.

The annotated bounds and `__post_init__` say what is well formed. They hold the shrinker and saved
files to cases that the harness can build, which includes inputs that a trainer must refuse.
"""
