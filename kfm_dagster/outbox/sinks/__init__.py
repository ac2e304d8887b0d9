"""Where announcements and heads can be sent, one sink a file."""
