"""Names the ids of the launch laws that the launch probe, the runner or the reports treat specially.

The laws are defined in `conformance/`, which the probes and the reports may not import. So the ids are kept here, where
all three can reach them.
"""

RUNS = "launch.runs"
SAME_COLLECTIVES = "launch.same-collectives"
GRADIENT = "launch.gradient"
UPDATE = "launch.update"
REWARDS = "launch.rewards"
RESUME = "launch.resume"
LAYOUT = "launch.layout"
UNCHANGED = "launch.unchanged"
OWN_LAWS = "launch.own-laws"

CRASHES_AND_HANGS = (RUNS, SAME_COLLECTIVES)
"""The laws that report why a job ended early, which may have left the other laws with nothing to judge."""
ONLY_FOR_LANGUAGE_JOBS = ("launch.prompt", "launch.same-tokens", "launch.reference")
