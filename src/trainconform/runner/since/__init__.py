"""Implements `--since REF`, which reports the changed lines that no law has seen run. --against does this too.

A pass says nothing of new code that the suite never reached, such as a branch behind an option that no launch sets.
`history.py` gets the changes from git, `source.py` and `unseen.py` decide which lines count as having run, and
`marking.py` puts the two together for the report.

A line's status is True if it ran under a law, False if it did not, and None if it has nothing to run. A line is
"unseen" if no law would notice its effect, and then counts as not having run.
"""
