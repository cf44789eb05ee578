"""The cost model: blocks list their operators, and the operators are priced as kernels and collectives.

Sizes and times are NumPy arrays with one entry for each sharding, so the planner prices thousands of shardings with
the code that prices one estimate. docs/cost-model.md has the equations, and docs/glossary.md names the axes.
"""
