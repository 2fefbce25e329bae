"""The immutable result types that the analyses return, with their printed output and plots."""
