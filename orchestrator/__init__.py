"""Find the precision and memory set-up that trains a model stably and cheapest."""
