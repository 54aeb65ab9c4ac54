"""Sessions, data sources, and the kernels that a model really gets."""
