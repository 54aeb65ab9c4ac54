"""quantize(): load, normalise, dispatch to the algorithms, write the plan, verify and save."""
