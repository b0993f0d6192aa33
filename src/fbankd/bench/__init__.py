"""`fbankd bench`: how many workers this machine should run."""
