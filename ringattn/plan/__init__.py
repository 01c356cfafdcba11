"""Who computes and sends what. Integers only: no tensors, no ranks talking."""
