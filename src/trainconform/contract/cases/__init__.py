"""The test cases. A case is plain data that is saved as JSON, and its tensors are derived from its `seed` and shapes.

The annotated bounds and `__post_init__` say which cases are well formed. They keep shrunk and saved cases to those that
the suite can build, which includes inputs that a trainer must refuse.
"""
