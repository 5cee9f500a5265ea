"""One file for each trainer. Nothing else in the package imports a trainer."""
