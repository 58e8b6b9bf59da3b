"""Where each rank's time went: the file format and its recorder. Standard library only."""
