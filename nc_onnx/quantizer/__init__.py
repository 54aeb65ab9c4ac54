"""The plan, and the engine that writes it into the graph."""
