"""From a pair to its decision, and from an expert's label to the model, with no Kafka."""
