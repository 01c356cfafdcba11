"""Times ringattn beside its peers. See `python -m scripts.benchmark --help`."""
