"""Which label a pair gets."""
