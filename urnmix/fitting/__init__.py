"""The public fitting functions: point estimates and posterior sampling."""
