"""Neural Compressor's adaptor interface, for a tuning loop that runs in another framework."""
