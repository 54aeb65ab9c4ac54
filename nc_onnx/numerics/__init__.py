"""Scales, rounding, observers and solvers. Arrays only, no graphs."""
