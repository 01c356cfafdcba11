"""`parallelize` for Hugging Face transformers."""
