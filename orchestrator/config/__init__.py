"""From a YAML file and overrides to a checked grid of trials. Imports neither torch nor Ray."""
