"""Cut a failing model down to the few operators that still fail in the same way."""
