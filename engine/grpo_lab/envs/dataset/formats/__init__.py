"""A reader for each kind of data file. `tables.py` picks one, and none knows what a column means."""
