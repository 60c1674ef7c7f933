"""What an agent holds: the client, and the jobs and memories that it returns."""
