"""Run the float model on samples and summarise its tensors."""
