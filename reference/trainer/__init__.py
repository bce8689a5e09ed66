"""A small, whole, batched GRPO trainer. It is judged like any other, and never calls the oracle."""
