"""Load, save, normalise and edit graphs."""
