"""Reading one worker's rows of a table, in batches."""
