"""What reaches into torch's internals. Nothing here knows about attention."""
