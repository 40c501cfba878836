"""What is learned from a lowered program: where it runs, what it computes, and how fast."""
