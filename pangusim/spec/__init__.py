"""Inputs: frozen, validated descriptions of a model, a cluster, a job and a plan."""
