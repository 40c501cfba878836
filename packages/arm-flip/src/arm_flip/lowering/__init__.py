"""What happens to a flip inside a delegate: choose a layout, decompose, emit REVERSE."""
