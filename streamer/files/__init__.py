"""JSON Lines, CSV, TSV and Parquet, as people really save them."""
