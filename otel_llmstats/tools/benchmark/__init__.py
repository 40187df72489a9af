"""`bench`: a child process runs the model, and its parent keeps the results."""
