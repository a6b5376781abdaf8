"""Our id map in front of torchrec's own tables."""
