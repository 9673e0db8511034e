"""Sweeps, tables, plots and reports."""
