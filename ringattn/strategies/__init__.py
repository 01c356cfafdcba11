"""Move tensors and run a plan. Allgather shares the ring's loop, and hybrid is Ulysses around ring."""
