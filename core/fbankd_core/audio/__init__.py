"""Audio as a stream of small blocks, whatever its container. One decoder serves the library, service and corpus job."""
