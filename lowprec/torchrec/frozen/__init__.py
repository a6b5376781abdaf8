"""What ``freeze`` makes of collections and sharded models."""
