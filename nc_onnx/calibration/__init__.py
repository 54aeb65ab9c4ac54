"""Calibration: run the float model on samples, and collect statistics of its tensors."""
