"""Finding a table's files, indexing them, agreeing on a schema and streaming shards. Internal."""
