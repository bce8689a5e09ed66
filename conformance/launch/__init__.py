"""What the launch laws require of a recorded job."""
