"""Try `parallelize` on a tiny model of every class in transformers."""
