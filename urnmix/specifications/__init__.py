"""The public models: what a user assumes, before any data."""
