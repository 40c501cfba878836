"""What each backend does with layouts, and the hand-over of a program to its partitioner."""
