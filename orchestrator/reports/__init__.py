"""Views of judged results: terminal, JSON, CSV and HTML."""
