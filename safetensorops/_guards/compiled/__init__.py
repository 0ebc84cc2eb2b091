"""What compiled code and custom operators were promised about memory."""
