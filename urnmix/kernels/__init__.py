"""Compiled numerical routines that the families and the inference algorithms share."""
