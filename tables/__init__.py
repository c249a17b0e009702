"""Reading tables: finding files, indexing them, agreeing on a schema, streaming shards. Internal."""
