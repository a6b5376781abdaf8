"""Tables on several ranks: the channel between the ranks, replicas, and what shards must do together."""
