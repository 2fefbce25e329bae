"""The distributions of a row within one cluster."""
