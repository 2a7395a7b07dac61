"""Routes, endpoints, prefix reuse and the caches that outlive a run."""
