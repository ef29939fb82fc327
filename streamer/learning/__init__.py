"""From expert label to model."""
