"""A small but complete GRPO trainer. The suite judges it like any other, and it shares no code with the oracle."""
