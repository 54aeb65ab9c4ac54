"""Validated, serialisable configs."""
