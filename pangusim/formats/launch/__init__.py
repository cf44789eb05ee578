"""Launch scripts, training logs and job files: read as scenarios, and written from them."""
