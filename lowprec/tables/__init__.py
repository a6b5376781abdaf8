"""Tables: their rows, the index of their ids, the groups that look them up, and their gradients."""
