"""What the launch laws require of a diffusion job."""
