"""The bodies of the launch laws, which judge the recording of a whole training job. `test_launch.py` registers them."""
