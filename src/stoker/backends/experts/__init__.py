"""Where routed experts live: a cache on the device, over host RAM, over the file on disk."""
