"""ZCH and converted collections, which stand in for torchrec's two."""
