"""Trees by leaf position and by path, with their labels and masks."""
