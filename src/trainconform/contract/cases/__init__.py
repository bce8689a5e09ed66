"""The test cases, each of which describes one input that the suite gives to a trainer.

A case holds only sizes, options and a `seed`, from which its tensors are derived. A failing case can therefore be
shrunk, told in one line by its `__str__`, and saved as JSON for `trainconform replay`. Saved cases must keep opening,
so no field may be renamed. `fixtures/probes/` chooses the cases to try.

The annotated bounds and `__post_init__` say which cases are well formed, so that shrinking never produces one that the
suite cannot build. A well-formed case may still be an input that the trainer must refuse.
"""
