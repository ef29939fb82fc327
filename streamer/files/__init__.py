"""Tables in and out, as people really save them.

Reading goes through these steps, and keeps the user's cells as they were saved:

    parts.py ─► formats/ ─► saved.py ─► fields.py ─► cells.py
    text        batches     rows        fields       records

`table.py` puts them together. A column settles what one cell cannot, such as the order of day and month.
"""
