"""The benchmark of own batches."""
