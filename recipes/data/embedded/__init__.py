"""Default data that needs no download: shipped in an ordinary package, or generated."""
