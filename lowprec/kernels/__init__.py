"""The hot loops. ``ops`` is the way in; nothing here is public."""
