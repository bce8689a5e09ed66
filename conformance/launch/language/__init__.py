"""What the launch laws require of a language job. None of it but `gradient` needs to know the loss."""
