"""Read files, data sets and data frames as tables of text, and write tables."""
