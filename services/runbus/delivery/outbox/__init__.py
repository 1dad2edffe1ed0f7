"""Messages to people who are not connected: taken in, kept in order and retried."""
