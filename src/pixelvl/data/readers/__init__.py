"""One reader for each storage format. Each returns `Rows` of plain dictionaries."""
