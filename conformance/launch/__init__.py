"""The bodies of the launch laws, which judge the recording of a whole training job. `test_launch.py` registers them.

A launch is a training script with its options. The suite runs it several times, on a tiny model, with small sizes and
with rewards of its own choosing. The exact run is in fp32, where rounding is small enough for strict checks, and the
native run is in the job's own dtypes. A rollout is here one round of sampling and training.

`language/` and `diffusion/` judge the two kinds of job, and the files beside them serve both. What a law could not
check, it lists as unjudged, which does not change the verdict. It raises `NotCovered` if it can judge nothing, and
`NotReached` if the job stopped before the point that it judges.
"""
