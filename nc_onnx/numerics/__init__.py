"""Scales, rounding and observers. Arrays only, no graphs."""
