"""Measured runs, collective benchmarks and profiler output."""
