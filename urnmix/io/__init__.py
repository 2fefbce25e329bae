"""Readers for the file formats, and assignment of roles to the columns of a table."""
