"""Child processes, files, memory and HTTP: all that differs by operating system."""
