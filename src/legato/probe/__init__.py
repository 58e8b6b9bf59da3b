"""What `legato doctor` runs inside a foreign script. It observes, and changes no value.

That script's environment may lack Legato, so this folder uses only the standard library of Python 3.8, the
script's own PyTorch, and relative imports.
"""
