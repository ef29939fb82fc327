"""Tables in and out, as people really save them.

Reading goes through three steps, and each keeps the user's cells as they were saved:

    parts.py ─► a format's reader ─► saved.py ─► fields.py ─► cells.py
    files and text                   rows        fields       records

`table.py` puts them together. A column settles what one cell cannot, such as the order of day and month.
"""
