"""What a sensor needs to know: what has arrived, and where there is work to do."""
