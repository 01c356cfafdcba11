"""`context_parallel`: reroute torch's own attention functions, inside any model."""
