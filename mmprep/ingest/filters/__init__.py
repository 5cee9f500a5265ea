"""Leaving records out or changing them: --where, --dedup and --recaption."""
