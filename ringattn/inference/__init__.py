"""The sharded KV cache. `ringattn.layers` exports it."""
