"""The model of torch's operators: their schemas, the routes to them, and what one call reads and writes."""
