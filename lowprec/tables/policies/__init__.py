"""Which ids get a row, and which lose theirs."""
