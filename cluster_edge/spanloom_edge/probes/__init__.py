"""Pure parsers for the dumps of hardware tools, one for each format."""
