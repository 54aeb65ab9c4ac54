"""This folder goes on a recorded program's PYTHONPATH, so it holds `sitecustomize` alone."""
