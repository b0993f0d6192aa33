"""The HTTP front end. It moves bytes and never decodes or computes. Internal: run `fbankd serve`."""
