"""Bin packing, on lengths and budgets alone."""
