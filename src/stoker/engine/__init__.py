"""Scheduling, caching and stopping. Nothing here knows a device."""
