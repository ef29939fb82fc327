"""Records as bytes: plain JSON, and Avro, Protobuf and JSON Schema in Confluent's wire format."""
