"""Tables in and out: CSV, TSV, Excel, JSON and Parquet, as people really save them."""
