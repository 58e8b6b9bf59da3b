"""`legato selftest`: checks Legato on this machine's device, and times it. `catalogue.py` has the list."""
