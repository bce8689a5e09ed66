"""The result model and its renderers. They know results only, never laws or adapters."""
