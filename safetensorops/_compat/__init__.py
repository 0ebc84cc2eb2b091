"""Every use of a private or release-dependent part of torch."""
