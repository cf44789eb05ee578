"""The plan search: enumerate a stated space, prune it with bounds, and refine the finalists."""
