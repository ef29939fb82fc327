"""Each format's reader and writer. A reader gives rows of cells as they were saved, and knows nothing of records."""
