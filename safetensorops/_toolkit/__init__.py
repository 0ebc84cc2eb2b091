"""What several guards need: ways to read a call, to measure a tensor and to remember a storage."""
