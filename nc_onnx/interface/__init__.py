"""What a model's inputs and outputs mean: tokens, masks, padding, caches and state."""
