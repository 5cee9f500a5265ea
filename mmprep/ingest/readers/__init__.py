"""Bytes become numbered records, in chunks that can be read independently.

Each container (file type) has a module here and an entry in `containers.py`.
"""
