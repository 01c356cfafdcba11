"""Private parts of `nn.Module`."""

# What `__call__` runs. A wrapper of these runs before torch looks up `forward`, and so may replace that.
CALL_METHODS = ("_call_impl", "_compiled_call_impl")
