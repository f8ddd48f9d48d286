"""Files of requests in OpenAI's batch format, run to a file of results that survives a kill."""
