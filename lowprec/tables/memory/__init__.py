"""Where a large table lives: untouched memory or files, within what the job can spare."""
