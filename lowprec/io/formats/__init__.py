"""The files and folders that hold saved tensors: one writer for each kind, and a reader for each format."""
