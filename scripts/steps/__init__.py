"""The benchmark of whole training steps."""
