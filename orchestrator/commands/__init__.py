"""One module for each command, imported only when it is asked for. Each has `run(arguments) -> int`."""
