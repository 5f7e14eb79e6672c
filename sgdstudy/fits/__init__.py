"""A user's own training as a run: the monitor, and the folder that it keeps."""
