"""Importing and exporting graphs in other libraries' formats."""
