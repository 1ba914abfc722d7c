"""Models, data and losses. Private; knows nothing of precision, wrapping or scheduling."""
