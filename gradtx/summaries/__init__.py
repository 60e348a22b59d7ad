"""What an optimizer does to each leaf of a tree, found without allocating anything."""
