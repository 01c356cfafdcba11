"""`parallelize` for diffusers transformers."""
