"""Exporting trees in other libraries' formats."""
