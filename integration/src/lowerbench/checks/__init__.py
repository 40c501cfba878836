"""What is learned from a lowered program: where it runs, and whether it is right."""
