"""The output that users read: the console, the loggers, and the JSON and CSV files of a run or a sweep."""
