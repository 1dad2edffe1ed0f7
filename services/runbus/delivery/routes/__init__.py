"""The HTTP operations, grouped by what they are about."""
