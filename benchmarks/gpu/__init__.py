"""What a step costs on a GPU: counted in the program for an H100, or timed on a real card."""
