"""The ids of the launch laws that the probe, the runner or the reports treat specially."""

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
ONLY_FOR_LANGUAGE_JOBS = ("launch.prompt", "launch.same-tokens", "launch.reference")
