"""A folder for PYTHONPATH, by which the processes that a watched script starts are watched too."""
