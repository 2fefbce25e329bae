"""Formatting, atomic file writing and memory checks, used by all higher layers."""
