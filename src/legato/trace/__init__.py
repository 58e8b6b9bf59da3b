"""Where each rank's time went: the file format and its recorder.

The probe takes this folder into other environments, so it keeps to the standard library of Python 3.8 and to
relative imports.
"""
