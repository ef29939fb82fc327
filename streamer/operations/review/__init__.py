"""Gets experts' answers to the review requests: through a sheet, or on a page."""
