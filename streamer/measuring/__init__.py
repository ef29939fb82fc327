"""What share of the ads is irrelevant: the model's probabilities, corrected by experts' audits."""
