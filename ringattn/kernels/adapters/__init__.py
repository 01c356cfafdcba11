"""One kernel a file. Each hides its kernel's quirks, and imports its package only when asked."""
