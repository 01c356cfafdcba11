"""Try a kernel out before relying on it. `trials.py` runs every trial, and `verdicts.py` remembers."""
