"""A folder of models that work together, quantized and judged as one."""
