"""In-memory datasets, and the parsing and encoding of their columns and cells."""
