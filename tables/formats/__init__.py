"""A reader for each form that a table can come in. Each makes a `Source` of chunks."""
