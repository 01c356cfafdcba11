"""Local attention kernels behind one contract. They know nothing of ranks."""
