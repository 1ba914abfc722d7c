"""File formats, read lazily and with the place of every row."""
