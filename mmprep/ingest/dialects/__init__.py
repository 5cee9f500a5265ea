"""Records become samples. A dialect is a function and an entry in `detect.py`."""
