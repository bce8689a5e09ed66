"""How the oracle calls each model family on one sample."""
