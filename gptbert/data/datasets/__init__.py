"""One reader for each data set or layout."""
