"""The only code that hooks or patches torch: one observer of its ops, and one table of patches."""
