"""Inferring the types of columns, and the schema that a model keeps."""
