"""Implements `--against REF`, which judges a change by comparing it with the commit that it started from.

The job runs at both commits, so that `launch.unchanged` can tell whether the change alters training. Laws that fail are
judged at both too, so that a pull request is not blocked by a fault that it did not bring in.

"The other commit" is the merge base of REF and the checkout, and "today's" files are those of the working tree. A
recording is what one run of a launch sampled and trained at the other commit. A trailer is a line such as
`Changes-training: WHY` at the end of a commit's message.
"""
