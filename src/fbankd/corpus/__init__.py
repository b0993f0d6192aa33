"""The corpus job. Cuts are handled as the plain dicts of lhotse's manifests, so the parent never loads torch."""
