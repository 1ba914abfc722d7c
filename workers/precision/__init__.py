"""What a precision mode does to a model and its optimizer."""
