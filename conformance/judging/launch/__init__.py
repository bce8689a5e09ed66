"""What the launch laws compute from a recorded launch."""
