"""The architecture search: propose shapes, plan each one, and recommend one from the Pareto front."""
