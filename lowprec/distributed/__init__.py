"""What the ranks that replicate a table send each other."""
