"""Takes a sweep from its grid to its results: looks first, then trains what is missing."""
